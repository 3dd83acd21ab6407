"""Resolving a spec to a built-in backend, or to one that a package registers by entry point."""

from dataclasses import replace
from importlib.metadata import EntryPoints, entry_points
from pkgutil import resolve_name
from typing import Any

from pytest_asrdiff.backends.base import ASRBackend, TTSBackend
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Role, Spec
from pytest_asrdiff.errors import BackendError, SettingError, suggest_name, wrap_backend_errors

# Each kind's usage, and its class as `module:name`, which is imported on first use.
_BUILT_IN_KINDS: dict[Role, dict[str, tuple[str, str]]] = {
    "asr": {
        "hf": ("hf:ID_OR_DIRECTORY", "hf:TransformersASR"),
        "faster-whisper": ("faster-whisper:ID_OR_DIRECTORY", "faster_whisper:FasterWhisperASR"),
        "openai": ("openai:URL", "openai:OpenAIASR"),
        "cmd": ("cmd:PROGRAM ARGS", "command:CommandASR"),
        "py": ("py:MODULE:NAME", "python:PythonASR"),
        "recorded": ("recorded:FILE", "recorded:RecordedFile"),
        "column": ("column:NAME", "recorded:RecordedColumn"),
    },
    "tts": {
        "piper": ("piper[:VOICE]", "piper:PiperTTS"),
        "gtts": ("gtts[:LANG]", "gtts:GoogleTTS"),
        "espeak": ("espeak[:VOICE]", "espeak:EspeakTTS"),
        "cmd": ("cmd:PROGRAM ARGS", "command:CommandTTS"),
        "py": ("py:MODULE:NAME", "python:PythonTTS"),
    },
}
_HF_ALIASES = {
    "wav2vec": "facebook/wav2vec2-base-960h",
    "whisper": "openai/whisper-base",
    "whisper-tiny": "openai/whisper-tiny",
    "whisper-small": "openai/whisper-small",
}


def resolve_alias(spec: Spec) -> Spec:
    if spec.role == "asr" and spec.body in _HF_ALIASES:
        return replace(spec, kind="hf", target=_HF_ALIASES[spec.body])
    return spec


def create_backend(spec: Spec, settings: Settings) -> Any:
    """Return an `ASRBackend` or a `TTSBackend`, by `spec.role`. No model is loaded yet."""
    spec = resolve_alias(spec)
    if spec.kind in _BUILT_IN_KINDS[spec.role]:
        usage, class_path = _BUILT_IN_KINDS[spec.role][spec.kind]
        if not spec.target and "[:" not in usage:
            raise SettingError(f"{spec}: the target is missing. Write {usage}.")
        return resolve_name(f"{__package__}.{class_path}")(spec, settings)
    # Scanning the installed distributions is slow, so built-in kinds skip it.
    plugins = entry_points(group=f"pytest_asrdiff.{spec.role}")
    if spec.kind not in plugins.names:
        raise _build_unknown_kind_error(spec, settings, plugins)
    with wrap_backend_errors(f"{spec}:"):
        return _load_plugin_class(spec.role, plugins.select(name=spec.kind))(spec, settings)


def _load_plugin_class(role: Role, plugins: EntryPoints) -> Any:
    class_paths = sorted({plugin.value for plugin in plugins})
    if len(class_paths) > 1:
        raise SettingError(
            f"several packages register this kind: {', '.join(class_paths)}. Uninstall all but one."
        )
    backend_class = next(iter(plugins)).load()
    protocol = ASRBackend if role == "asr" else TTSBackend
    if protocol not in getattr(backend_class, "__mro__", ()):
        raise BackendError(
            f"its entry point {class_paths[0]} must be a subclass of {protocol.__name__}."
        )
    return backend_class


def _build_unknown_kind_error(spec: Spec, settings: Settings, plugins: EntryPoints) -> SettingError:
    usages = {kind: usage for kind, (usage, _) in _BUILT_IN_KINDS[spec.role].items()}
    usages |= {kind: kind for kind in sorted(plugins.names - usages.keys())}
    aliases = _HF_ALIASES if spec.role == "asr" else {}
    labels = [label for role, label in settings.tables if role == spec.role]
    hint = suggest_name(spec.body, [*aliases, *labels]) or suggest_name(spec.kind, usages)
    if "/" in spec.kind and spec.role == "asr":
        hint = f" Did you mean 'hf:{spec.body}'?"
    known = ", ".join([*aliases, *usages.values()])
    return SettingError(f"{spec}: no such {spec.role.upper()}.{hint} Known: {known}.")
