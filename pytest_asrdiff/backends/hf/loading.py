"""Loading a transformers checkpoint, and rejecting one that is incomplete."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from pytest_asrdiff.backends.hf import ModelPaths
from pytest_asrdiff.backends.hf.checkpoint import GENERATION_CONFIG
from pytest_asrdiff.backends.hf.execution import SharedModel, silence_transformers
from pytest_asrdiff.errors import BackendError, format_exception

# Never used here, and absent from valid checkpoints such as wav2vec2-base-960h and roberta-base.
_OPTIONAL_WEIGHT = re.compile(r"masked_spec_embed|^pooler\.")
_ADAPTER_WEIGHT = re.compile(r"lora_|ia3_")
_PROCESSOR_FIX = (
    "Set the `processor` option to the hub id or directory that the model was tuned from, or save "
    "the processor beside the model: processor.save_pretrained(directory)."
)
# Language models pad their embedding matrix, by up to a few hundred rows.
_VOCABULARY_PADDING_MULTIPLE = 64
_MAX_VOCABULARY_PADDING = 0.01


def load_encoder(
    paths: ModelPaths,
    architectures: Sequence[str],
    device: str,
    dtype: str,
    seed: int | None = None,
) -> SharedModel:
    """Load the model without its head or decoder. With a `seed`, its weights are random."""
    config = load_config(paths)
    if seed is None and paths.adapter and architectures:
        # An adapter's weights are named after the modules of the class that it was trained on.
        model_class = getattr(transformers, architectures[0], transformers.AutoModel)
        model = load_model(model_class, paths, dtype, "in full").base_model
    elif seed is None:
        model = load_model(transformers.AutoModel, paths, dtype, "in full")
    else:
        with silence_transformers(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]
    return SharedModel(model.get_encoder() if config.is_encoder_decoder else model, device)


def load_extractor(directory: Path) -> Any:
    return _load_preprocessor(transformers.AutoFeatureExtractor, directory, "feature extractor")


def load_tokenizer(directory: Path) -> Any:
    tokenizer = _load_preprocessor(transformers.AutoTokenizer, directory, "tokenizer")
    if not has_vocabulary(tokenizer):
        raise BackendError(f"its tokenizer has no vocabulary. {_PROCESSOR_FIX}")
    return tokenizer


def has_vocabulary(tokenizer: Any) -> bool:
    """Some tokenizers load with no vocabulary if their files are missing, and decode to nothing."""
    return len(tokenizer) > len(getattr(tokenizer, "added_tokens_encoder", ())) + 1


def _load_preprocessor(auto_class: Any, directory: Path, name: str) -> Any:
    try:
        with silence_transformers():
            return auto_class.from_pretrained(directory)
    except (OSError, TypeError, ValueError) as error:
        raise BackendError(
            f"its {name} can't be read ({format_exception(error)}). {_PROCESSOR_FIX}"
        ) from error


def load_config(paths: ModelPaths) -> Any:
    with silence_transformers():
        return transformers.AutoConfig.from_pretrained(paths.model, trust_remote_code=False)


def load_model(auto_class: Any, paths: ModelPaths, dtype: str, requirement: str) -> Any:
    """Load the weights, with the adapter applied and the generation config set."""
    if paths.tokenizer_source:
        _check_tokenizer(paths, paths.tokenizer_source)
    with silence_transformers():
        model, info = auto_class.from_pretrained(
            paths.model,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=bool(paths.adapter),
        )
        missing_keys = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
        if paths.adapter:
            from pytest_asrdiff.backends.hf.adapters import apply_adapter

            model, stored_keys = apply_adapter(model, paths.adapter)
            missing_keys -= stored_keys
        _load_missing_generation_config(model, paths)
    if missing := sorted(key for key in missing_keys if not _OPTIONAL_WEIGHT.search(key)):
        raise BackendError(
            f"the checkpoint is missing {len(missing)} weights, such as {missing[0]}, which would "
            f"be random. Give a model that was trained and saved {requirement}."
        )
    if unused := sorted(filter(_ADAPTER_WEIGHT.search, info["unexpected_keys"])):
        raise BackendError(
            f"the checkpoint has {len(unused)} adapter weights, such as {unused[0]}, which would "
            "not be loaded. Merge the adapter into the model, and save it again."
        )
    return model


def _load_missing_generation_config(model: Any, paths: ModelPaths) -> None:
    """Use the processor's if the checkpoint has none. Keys in its own config.json still apply."""
    if (paths.model / GENERATION_CONFIG).exists() or not model.can_generate():
        return
    if (paths.processor / GENERATION_CONFIG).exists():
        config: Any = transformers.GenerationConfig.from_pretrained(paths.processor)
        values = model.generation_config.to_diff_dict()
        config.update(
            allow_custom_entries=True,
            **{key: values[key] for key in values if not key.startswith("_")},
        )
        model.generation_config = config


def _check_tokenizer(paths: ModelPaths, source: Path) -> None:
    """Reject a tokenizer from `source` whose token ids can't be those that the model outputs."""
    config, tokenizer = load_config(paths), load_tokenizer(paths.processor)
    if (size := _get_vocabulary_size(config)) is None:
        return
    # A CTC tokenizer appends special tokens that the model never outputs.
    surplus_ids = set(range(size, len(tokenizer))) - set(tokenizer.all_special_ids)
    max_padding = 0 if size % _VOCABULARY_PADDING_MULTIPLE else size * _MAX_VOCABULARY_PADDING
    is_compatible = not surplus_ids and size - len(tokenizer) <= max_padding
    if not is_compatible and (source / "config.json").is_file():
        is_compatible = size == _get_vocabulary_size(load_config(paths._replace(model=source)))
    if not is_compatible:
        reason = f"has {len(tokenizer)} tokens, but the model's vocab_size is {size}"
    elif hasattr(config, "ctc_loss_reduction") and config.pad_token_id != tokenizer.pad_token_id:
        reason = f"has the CTC blank at id {tokenizer.pad_token_id}, not {config.pad_token_id}"
    else:
        return
    raise BackendError(f"the tokenizer in {source} {reason}. {_PROCESSOR_FIX}")


def _get_vocabulary_size(config: Any) -> int | None:
    return getattr(config.get_text_config(decoder=True), "vocab_size", None)
