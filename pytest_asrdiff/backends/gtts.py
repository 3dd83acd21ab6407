"""`gtts[:LANG]`: Google Translate's TTS, over the network.

gTTS only builds the requests. It would send them with no retries or TLS verification, and in some
versions with no timeout.
"""

import base64
import re
from typing import Annotated, Any

import msgspec
import numpy as np

from pytest_asrdiff.audio.decoding import decode_audio
from pytest_asrdiff.backends.base import (
    Description,
    ExternalOptions,
    NonNegativeInt,
    PositiveInt,
    Seconds,
    TTSBackend,
    format_language_warning,
    get_library_versions,
    normalize_language_tag,
    read_options,
)
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, SettingError
from pytest_asrdiff.types import Samples

_GOOGLE_CODES = {"he": "iw", "jv": "jw", "nb": "no", "fil": "tl"}
# Base64 in a JSON list, inside a JSON string, where its padding may be escaped.
_BASE64_AUDIO = re.compile(rb'"jQ1olc",\s*"\[\\"([^"=]+?)(?:=|\\+u003d)*\\"\]')
_FIX = "Try again later, or use another TTS."


class GoogleOptions(ExternalOptions, frozen=True):
    tld: Annotated[str, msgspec.Meta(pattern=r"^(com|(com?\.)?[a-z]{2})$")] = "com"
    timeout: Seconds = 30
    retries: NonNegativeInt = 3
    concurrency: PositiveInt = 1


class GoogleTTS(TTSBackend):
    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._run_language = settings.language
        self._options = read_options(spec, GoogleOptions)
        self.concurrency = self._options.concurrency

    def describe(self) -> Description:
        versions = get_library_versions("gTTS", extra="gtts")
        requested = self._spec.target or self._run_language
        self._language = _get_google_code(requested)
        options = self._options
        # Cached between runs even with no `version`, since test inputs should stay fixed.
        identity = {
            "language": self._language,
            "tld": options.tld,
            "version": str(options.version),
            **versions,
        }
        warning = format_language_warning([requested, self._language], self._run_language)
        title = f"gTTS {self._language}{warning}, which sends the text to Google"
        return Description(title, identity, external=True)

    def load(self) -> None:
        from gtts import gTTS

        from pytest_asrdiff.backends import http

        self._request_builder, self._http = gTTS, http

    def speak(self, text: str) -> Samples:
        builder = self._request_builder(
            text, tld=self._options.tld, lang=self._language, lang_check=False
        )
        requests = builder._prepare_requests()
        # Decoded separately, since concatenated MP3 files would decode as the first one only.
        return np.concatenate([decode_audio(self._fetch_mp3(request)) for request in requests])

    def _fetch_mp3(self, request: Any) -> bytes:
        body = self._http.send_post(
            request.url,
            timeout=self._options.timeout,
            retries=self._options.retries,
            fixes=dict.fromkeys((400, 403, 404), _FIX),
            data=request.body,
            headers=dict(request.headers),
        )
        chunks = _BASE64_AUDIO.findall(body)
        if not chunks:
            raise BackendError(
                f"Google returned HTTP 200 with no audio: {self._http.quote_body(body)}. {_FIX}"
            )
        return b"".join(base64.b64decode(chunk + b"==") for chunk in chunks)


def _get_google_code(requested: str) -> str:
    from gtts.lang import tts_langs

    known: dict[str, str] = {normalize_language_tag(code): code for code in tts_langs()}
    primary = get_primary_language(requested)
    for tag in (normalize_language_tag(requested), primary, _GOOGLE_CODES.get(primary)):
        if tag in known:
            return known[tag]
    raise SettingError(
        f"gTTS has no language {requested!r}. Write gtts:LANG, with one of "
        f"{', '.join(known.values())}."
    )
