"""Decoding through a model's own `generate`."""

import inspect
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import transformers

from pytest_asrdiff.backends.hf import TransformersOptions
from pytest_asrdiff.backends.hf.decoder import reject_nan
from pytest_asrdiff.backends.hf.execution import SeededRandomness
from pytest_asrdiff.errors import BackendError, suggest_name

_GenerationConfig: Any = transformers.GenerationConfig  # Its constructor has no types.
# These change the inputs or the output's structure, run other code, or depend on the clock.
_RESERVED_KEY = re.compile(
    r"_.*|output_.*|return_(?!timestamps).*|num_return_sequences|max_time|transformers_version"
    r"|inputs?(_.*)?|.*attention_mask|language|tgt_lang|task|prompt_ids|forced_decoder_ids"
    r"|generation_config|logits_processor|stopping_criteria|custom_generate|streamer|.*assistant.*"
    r"|kwargs|num_segment_frames"
)
# Without the second key, Whisper ignores the first or crashes.
_WHISPER_PREREQUISITES = {
    "compression_ratio_threshold": "temperature",
    "logprob_threshold": "temperature",
    "no_speech_threshold": "logprob_threshold",
}


def generate_sequences(
    model: Any,
    inputs: Mapping[str, Any],
    options: TransformersOptions,
    *,
    adds_noise: bool = False,
    **arguments: Any,
) -> Any:
    """Return the token ids from `model.generate`. `options` take precedence over `arguments`."""
    arguments |= build_generate_arguments(model, options)
    config = model.generation_config
    is_sampling = arguments.get("do_sample", config.do_sample) or arguments.get("temperature")
    processors = [*arguments.pop("logits_processor", ()), lambda _, scores: reject_nan(scores)]
    with SeededRandomness(model.device) if is_sampling or adds_noise else nullcontext():
        output = model.generate(
            **inputs, **arguments, return_dict_in_generate=False, logits_processor=processors
        )
    # Transducers, and Whisper with `logprob_threshold`, ignore `return_dict_in_generate`.
    return output["sequences"] if isinstance(output, Mapping) else output


def build_generate_arguments(model: Any, options: TransformersOptions) -> dict[str, Any]:
    """Merge `beams` and `generate`, and reject a key that `model.generate` would ignore."""
    if options.beams and "num_beams" in options.generate:
        raise BackendError("beams and generate.num_beams are both set. Remove one.")
    arguments = {"num_beams": options.beams, "do_sample": False} if options.beams else {}
    arguments |= options.generate
    if options.generate:
        _validate_generate_keys(model, options.generate, arguments)
    return arguments


def _validate_generate_keys(
    model: Any, table: Mapping[str, Any], arguments: Mapping[str, Any]
) -> None:
    config, fields = model.generation_config, vars(_GenerationConfig())
    parameters = inspect.signature(model.generate).parameters
    known_keys = [key for key in (*fields, *parameters) if not _RESERVED_KEY.fullmatch(key)]
    for key in table:
        if key not in known_keys:
            raise BackendError(
                f"generate.{key} can't be set for a {model.config.model_type} model."
                f"{suggest_name(key, known_keys)} Remove or correct that key."
            )
    if "max_length" in table and arguments.get("max_new_tokens", config.max_new_tokens):
        raise BackendError("max_new_tokens overrides generate.max_length. Set only max_new_tokens.")
    values = {key: getattr(config, key) for key in ("do_sample", "num_beams", "use_cache")}
    values |= {key: value for key, value in arguments.items() if key in fields}
    if "temperature" in parameters:  # Whisper samples at each positive temperature of a list.
        if "do_sample" in table:
            raise BackendError("Whisper ignores generate.do_sample. Set generate.temperature.")
        for key, other in _WHISPER_PREREQUISITES.items():
            if key in table and arguments.get(other, getattr(config, other, None)) is None:
                raise BackendError(f"generate.{key} needs generate.{other}. Set both.")
        temperature = table.get("temperature")
        if (
            arguments.get("num_beams", 1) > 1
            and isinstance(temperature, float | int)
            and temperature
        ):
            raise BackendError(f"Whisper uses no beams at temperature {temperature}. Remove one.")
        values["do_sample"] = bool(values.pop("temperature", None))
    elif values.get("temperature") == 0 and not values["do_sample"]:
        del values["temperature"]  # The usual way to request greedy search.
    try:
        _GenerationConfig(**values).validate(strict=True)
    except (TypeError, ValueError) as error:
        raise BackendError(f"the `generate` option is invalid: {error}") from None
