"""`espeak[:VOICE]`: the espeak-ng program, a formant synthesiser for many languages."""

import re
import shutil
from typing import NamedTuple

from pytest_asrdiff.audio.decoding import decode_audio
from pytest_asrdiff.backends.base import (
    Description,
    Options,
    Seconds,
    TTSBackend,
    format_language_warning,
    get_library_versions,
    normalize_language_tag,
    read_options,
)
from pytest_asrdiff.backends.command import run_program
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, SettingError, suggest_name
from pytest_asrdiff.types import Samples

_PROGRAM = "espeak-ng"
# It reads [[...]] as phonemes, and a control character as the start of a command.
_MARKUP_ESCAPES = str.maketrans({"[": "(", "]": ")", **dict.fromkeys(map(chr, range(32)), " ")})
_VOICE_ROW = re.compile(r"^ *(\d+) +(\S+) +\S+ +(\S+) +(\S+)(.*)", re.MULTILINE)
# Its default voice for Mandarin reads the pinyin of each character as English.
_PREFERRED_VOICES = dict.fromkeys(("zh", "cmn"), "cmn-latn-pinyin")


class EspeakOptions(Options, frozen=True):
    timeout: Seconds = 60


class _Voice(NamedTuple):
    file: str
    languages: list[str]


class EspeakTTS(TTSBackend):
    expands_numbers = False
    concurrency = None

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._language = settings.language
        self._options = read_options(spec, EspeakOptions)

    def describe(self) -> Description:
        if shutil.which(_PROGRAM) is None:
            raise BackendError(
                f"the program {_PROGRAM} is not on PATH. Install it: apt install {_PROGRAM}, "
                f"or brew install {_PROGRAM}."
            )
        version = self._run_espeak("--version").decode().partition("Data at")[0].split()[-1]
        name, plus, variant = self._spec.target.partition("+")
        voice = self._find_voice(name)
        if plus and f"!v/{variant} " not in self._run_espeak("--voices=variant").decode():
            raise SettingError(
                f"there is no variant {variant!r}. Choose from `{_PROGRAM} --voices=variant`."
            )
        self._voice = f"{voice.file}{plus}{variant}"
        identity = {_PROGRAM: version, "voice": self._voice, **get_library_versions("soxr")}
        warning = format_language_warning(voice.languages, self._language)
        return Description(f"{_PROGRAM} {version}, voice {self._voice}{warning}", identity)

    def speak(self, text: str) -> Samples:
        arguments = ["-v", self._voice, "-b", "1", "--stdin", "--stdout"]
        stdin = text.translate(_MARKUP_ESCAPES).encode()
        return decode_audio(self._run_espeak(*arguments, stdin=stdin))

    def _run_espeak(self, *arguments: str, stdin: bytes = b"") -> bytes:
        argv = [_PROGRAM, *arguments]
        return run_program(argv, self._spec.base_directory, self._options.timeout, stdin)[0]

    def _find_voice(self, name: str) -> _Voice:
        """espeak-ng often falls back silently to another voice if `name` is unknown."""
        listing = self._run_espeak("--voices=mb" if name.startswith(("mb-", "mb/")) else "--voices")
        voices = _parse_voices(listing.decode(errors="replace"))
        primary = get_primary_language(self._language)
        candidates = [name] if name else [self._language, primary]
        for tag in map(normalize_language_tag, candidates):
            if voice := voices.get(_PREFERRED_VOICES.get(tag, tag)) or voices.get(tag):
                return voice
        selector = repr(name) if name else f"for --asr-language={self._language}"
        raise SettingError(
            f"{_PROGRAM} has no voice {selector}.{suggest_name(candidates[0], voices)} "
            f"Write espeak:VOICE, with one from `{_PROGRAM} --voices`."
        )


def _parse_voices(listing: str) -> dict[str, _Voice]:
    """Index voices by file, title and language. For each name, the lowest priority wins."""
    entries = []
    for priority, language, title, file, other_languages in _VOICE_ROW.findall(listing):
        ranked = [(language, priority), *re.findall(r"\((\S+) (\d+)\)", other_languages)]
        voice = _Voice(file, [tag for tag, _ in ranked])
        ranked += [(name, 0) for name in (file, file.rpartition("/")[2], title)]
        entries += [(int(rank), normalize_language_tag(name), voice) for name, rank in ranked]
    return {name: voice for _, name, voice in sorted(entries, reverse=True)}
