"""Applying a PEFT adapter to a transformers model."""

import re
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from pytest_asrdiff.backends.hf.checkpoint import ADAPTER_CONFIG, read_json
from pytest_asrdiff.errors import BackendError, format_exception

# Loading an MMS language adapter overwrites these.
_MMS_WEIGHT = re.compile(r"^lm_head\.|\.adapter_layer\.")


def apply_adapter(model: Any, directory: Path) -> tuple[Any, set[str]]:
    """Merge the adapter into `model`, or inject it where merging would change the output.

    Also return the names of the weights that it stores, which include its `modules_to_save`.
    """
    config = _load_adapter_config(directory)
    keys = {
        key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        for key in peft.load_peft_weights(str(directory), device="cpu")
    }
    if getattr(model.config, "adapter_attn_dim", None) and any(map(_MMS_WEIGHT.search, keys)):
        raise BackendError(
            "its PEFT adapter changes lm_head or adapter_layer, which an MMS language adapter "
            "would overwrite. Save the result of merge_and_unload()."
        )
    try:
        adapted = peft.PeftModel.from_pretrained(
            model, str(directory), config=config, strict_adapter_check="error", torch_device="cpu"
        )
    except (KeyError, RuntimeError, ValueError) as error:
        raise BackendError(
            f"its adapter does not match {type(model).__name__} ({format_exception(error)}). Check "
            f"the base model and target_modules in {ADAPTER_CONFIG}. If training resized a layer, "
            "save model.config beside the adapter."
        ) from error
    if _is_mergeable(adapted):
        return adapted.merge_and_unload(safe_merge=True), keys
    return adapted.get_base_model(), keys


def _load_adapter_config(directory: Path) -> Any:
    values = read_json(directory / ADAPTER_CONFIG)
    config = peft.PeftConfig.from_pretrained(str(directory))
    # peft drops the keys of a later version with only a warning.
    known_keys = {field.name for field in fields(config)}
    if unknown_keys := sorted(key for key in values.keys() - known_keys if values[key]):
        raise BackendError(
            f"{ADAPTER_CONFIG} sets {', '.join(unknown_keys)}, which peft {peft.__version__} "
            "would ignore. Run: pip install --upgrade peft"
        )
    return config


def _is_mergeable(model: Any) -> bool:
    """Half precision would round the delta away, and a tied weight would apply it to two layers."""
    use_counts = Counter(id(value) for _, value in model.named_parameters(remove_duplicate=False))
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    weights: list[Any] = [getattr(layer.get_base_layer(), "weight", None) for layer in layers]
    return all(use_counts[id(weight)] == 1 and weight.dtype == torch.float32 for weight in weights)
