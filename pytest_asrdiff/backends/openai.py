"""`openai:URL`: a transcription endpoint of OpenAI, Azure, vLLM, whisper.cpp or the like."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import SplitResult, parse_qs, urlsplit

import msgspec

from pytest_asrdiff.backends.base import (
    ASRBackend,
    Description,
    ExternalOptions,
    NonNegativeInt,
    PositiveInt,
    Seconds,
    read_options,
    split_at_pauses,
)
from pytest_asrdiff.backends.passthrough import merge_options, normalize_keys
from pytest_asrdiff.config.redaction import ApiKey, Redactor
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.datasets.languages import get_whisper_code
from pytest_asrdiff.errors import BackendError, SettingError
from pytest_asrdiff.types import Samples, to_wav

# vLLM's default limit. It is 19 MB of WAV, where OpenAI and Azure accept 25.
_DEFAULT_MAX_SECONDS = 600
_LOOPBACK_HOST = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")
_OPENAI_HOST = re.compile(r"(\w+\.)?api\.openai\.com")
_AZURE_HOST = re.compile(
    r".+\.((openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)"
    r"|api\.cognitive\.microsoft\.com)"
)
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)")
_OPENAI_MODEL = "gpt-transcribe"
_OPENAI_FIELDS = (
    *("chunking_strategy", "include", "keywords", "known_speaker_names"),
    *("known_speaker_references", "language", "languages", "model", "prompt"),
    *("response_format", "stream", "temperature", "timestamp_granularities"),
)
# Above the similarity of whisper.cpp's `temperature_inc` to `temperature`, which is 0.85.
_MIN_TYPO_SIMILARITY = 0.9
# Other values put timestamps, speaker labels or events where the text is expected.
_ALLOWED_VALUES = {"response_format": ("json", "verbose_json"), "stream": ("false",)}
_DECODING_FIELD = re.compile(r"prompt|hotword|keyword|vocabulary")
_FIXES = {
    **dict.fromkeys((400, 422), "Check the options `model`, `language`, `form` and `max-seconds`."),
    **dict.fromkeys((401, 403), "Check the key, `api-key-env` and `api-key-header`."),
    404: "Check the option `model`, and give the endpoint's full URL.",
    413: "Raise the server's upload limit, or lower `max-seconds`.",
}


class OpenAIOptions(ExternalOptions, frozen=True):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    form: dict[str, Any] = {}
    form_env: dict[str, str] = {}
    max_seconds: PositiveInt | None = None
    timeout: Seconds = 120
    retries: NonNegativeInt = 3
    concurrency: PositiveInt = 4
    api_key_env: str | None = None
    api_key_header: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]+\Z")] | None = None


class _HeaderKey(ApiKey):
    """With no `header`, it is sent as the service expects."""

    def __init__(self, variable: str | None, header: str | None, *, is_azure: bool) -> None:
        super().__init__(variable)
        if header and not variable:
            raise SettingError("`api-key-header` is set, but there is no key. Set `api-key-env`.")
        # Azure takes an Entra ID token, which is a JWT, as a bearer token.
        is_azure_key = is_azure and not self._value.startswith("eyJ")
        self._header = header or ("api-key" if is_azure_key else "Authorization")

    def authorize_request(self, request: Any) -> Any:
        if self._header.lower() == "authorization" or not self._value:
            return super().authorize_request(request)
        request.headers[self._header] = self._value
        return request


class _FormSecret(ApiKey):
    """A form field whose value is in the environment."""

    def __init__(self, name: str, variable: str) -> None:
        self._name, self._value = name, os.environ.get(variable, "").strip()
        if not self._value:
            raise SettingError(
                f"the environment variable that `form-env.{name}` names is unset or empty. Put "
                "the field's value in it; `form-env` takes the variable's name, never the value."
            )

    def get_field(self) -> tuple[str, str]:
        return self._name, self._value


class OpenAIASR(ASRBackend):
    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec, self._settings = spec, settings
        self._options = read_options(spec, OpenAIOptions)
        self.concurrency = self._options.concurrency

    def describe(self) -> Description:
        options = self._options
        self._url = url = _parse_endpoint(self._spec.target)
        is_openai, is_azure = _has_host(url, _OPENAI_HOST), _has_host(url, _AZURE_HOST)
        deployment = _AZURE_DEPLOYMENT.search(url.path)
        self._form = _read_form(options, self._settings, is_openai=is_openai)
        # Other servers get no default: vLLM would reject any name but that of its own model.
        if is_openai or deployment:
            self._form.setdefault("model", deployment[1] if deployment else _OPENAI_MODEL)
        model = self._form.get("model")
        if is_azure and not ("api-version" in parse_qs(url.query) if deployment else model):
            raise SettingError(
                "Azure needs a deployment. Give its target URI, which ends in ?api-version=DATE, "
                "or give the resource's URL and set `model` to the deployment's name."
            )
        variable = options.api_key_env
        if variable is None and url.scheme == "https" and (is_openai or is_azure):
            variable = "OPENAI_API_KEY" if is_openai else "AZURE_OPENAI_API_KEY"
        self._key = _HeaderKey(
            variable, options.api_key_header, is_azure=is_azure or bool(deployment)
        )
        variables = normalize_keys(options.form_env, "form-env")
        for name in variables.keys() & {*self._form, *_OPENAI_FIELDS, "file"}:
            raise SettingError(f"`form-env.{name}` conflicts with a regular field. Remove it.")
        for name in filter(_DECODING_FIELD.search, variables):
            raise SettingError(
                f"`form-env.{name}` changes transcripts, but `form-env` is for credentials, whose "
                "values are in no cache key. Move it to `form`."
            )
        self._form_secrets = [_FormSecret(*item) for item in variables.items()]
        identity = {"url": url.geturl(), "model": model, "language": options.language}
        # Only if set, so that the fingerprints in existing baselines still match.
        extras = {
            "form": sorted(field for field in self._form.items() if field[0] != "model"),
            "form-env": sorted(variables.items()),
            "max-seconds": options.max_seconds,
        }
        identity |= {name: value for name, value in extras.items() if value}
        title = f"{model or 'the default model'} at {url.geturl()}"
        return options.build_description(title, **identity)

    def load(self) -> None:
        from pytest_asrdiff.backends import http

        self._http = http

    def transcribe(self, samples: Samples, language: str) -> str:
        form = {"response_format": "json", **self._build_language_field(language), **self._form}
        call = partial(self._transcribe_chunks, samples, form)
        for secret in (self._key, *self._form_secrets):
            call = partial(secret.call_redacted, call)
        return call()

    def _build_language_field(self, language: str) -> dict[str, Any]:
        if _sets_language(self._form):
            return {}
        code = get_whisper_code(get_primary_language(self._options.language or language), ())
        model = str(self._form.get("model"))
        # GPT models take ISO 639-1, which has all of Whisper's two-letter codes but this one.
        if code == "jw" and "gpt-" in model:
            code = "jv"
        return {"languages": [code]} if _OPENAI_MODEL in model else {"language": code}

    def _transcribe_chunks(self, samples: Samples, form: Mapping[str, Any]) -> str:
        fields = [*_encode_fields(form), *(secret.get_field() for secret in self._form_secrets)]
        chunks = split_at_pauses(samples, self._options.max_seconds or _DEFAULT_MAX_SECONDS)
        return " ".join(filter(None, (self._request_transcript(c, fields) for c in chunks)))

    def _request_transcript(self, samples: Samples, fields: list[tuple[str, str]]) -> str:
        is_loopback = _has_host(self._url, _LOOPBACK_HOST)
        body = self._http.send_post(
            self._url.geturl(),
            timeout=self._options.timeout,
            retries=self._options.retries,
            fixes=_FIXES,
            auth=self._key.authorize_request,
            # A proxy would resolve a loopback address to its own host.
            proxies={"no_proxy": self._url.hostname} if is_loopback else None,
            data=fields,
            files={"file": ("audio.wav", to_wav(samples), "audio/wav")},
        )
        text = _parse_transcript(body)
        if text is None or any(key.is_echoed_in(text) for key in (self._key, *self._form_secrets)):
            raise BackendError(
                f"the server returned HTTP 200 with no transcript: {self._http.quote_body(body)}. "
                'Give the URL of an endpoint that returns {"text": ...}.'
            )
        # whisper.cpp ends each segment with a newline, in some versions inside a word. A segment
        # that starts a word has a leading space, as the first one does.
        if text.startswith(" ") and text.endswith("\n"):
            text = text.replace("\n", "")
        return text.strip()


def _read_form(options: OpenAIOptions, settings: Settings, *, is_openai: bool) -> dict[str, Any]:
    """Return the validated form fields that `options` sets."""
    form = merge_options(options.form, "form", options, {"model": "model", "prompt": "prompt"})
    if options.language and _sets_language(form):
        raise SettingError("`form` sets the language, as the option `language` does. Remove one.")
    for name in (key.partition("[")[0] for key in form):
        if name == "file":
            raise SettingError("`form.file` would replace the utterance's audio. Remove it.")
        # Other servers have fields of their own, and most ignore those that they don't know.
        cutoff = 0 if is_openai else _MIN_TYPO_SIMILARITY
        closest = difflib.get_close_matches(name.lower(), _OPENAI_FIELDS, n=1, cutoff=cutoff)
        if closest and name not in _OPENAI_FIELDS:
            raise SettingError(f"`form` has no field {name!r}. Did you mean {closest[0]!r}?")
    for key, value in _encode_fields(form):
        name = "_".join(re.findall(r"\w+", key))
        if value not in _ALLOWED_VALUES.get(name, [value]):
            raise SettingError(
                f"`form.{name}` is {value!r}, whose reply is not a plain transcript. Remove it, "
                f"or set it to {' or '.join(_ALLOWED_VALUES[name])}."
            )
        text, is_custom = f"{name}={value}", key.partition("[")[0] not in _OPENAI_FIELDS
        is_flag = value in ("true", "false")  # Such as whisper.cpp's `token_timestamps`.
        if is_custom and not is_flag and Redactor(settings, [text], {}).contains_secret(text):
            raise SettingError(
                f"`form.{key}` looks like a secret, which a baseline would store. Put it in an "
                f'environment variable, and name that with form-env = {{"{key}" = "NAME"}}.'
            )
    return form


def _sets_language(form: Mapping[str, Any]) -> bool:
    return any(key.removesuffix("[]") in ("language", "languages") for key in form)


def _encode_fields(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Flatten a table as OpenAI's client does, to `list[]` and `table[key]` fields."""
    match value:
        case Mapping():
            for key, item in value.items():
                yield from _encode_fields(item, f"{name}[{key}]" if name else key)
        case list():
            for item in value:
                yield from _encode_fields(item, f"{name.removesuffix('[]')}[]")
        case bool():
            yield name, str(value).lower()
        case str() | int() | float():
            yield name, str(value)
        case _:
            raise SettingError(f"`form.{name}` is a {type(value).__name__}. Write it as a string.")


def _parse_transcript(body: bytes) -> str | None:
    with suppress(ValueError):
        match json.loads(body):
            case {"text": str(text)} as response if not response.get("error"):
                return text
    return None


def _parse_endpoint(target: str) -> SplitResult:
    try:
        url = urlsplit(target.strip() if "://" in target else f"//{target.strip()}")
        url.port  # noqa: B018 (raises ValueError for an invalid port)
        if url.scheme not in ("", "http", "https") or not url.hostname or " " in url.netloc:
            raise ValueError
    except ValueError:
        raise SettingError(
            "that is not an HTTP URL. Write one such as openai:http://localhost:8000/v1, and put "
            "any other ASR before it or in a separate --asr."
        ) from None
    url = url._replace(scheme=url.scheme or ("http" if _has_host(url, _LOOPBACK_HOST) else "https"))
    base = url.path.rstrip("/") or ("/openai/v1" if _has_host(url, _AZURE_HOST) else "/v1")
    is_base = re.search(rf"(/v1|{_AZURE_DEPLOYMENT.pattern})$", base)
    return url._replace(path=f"{base}/audio/transcriptions") if is_base else url


def _has_host(url: SplitResult, pattern: re.Pattern[str]) -> bool:
    return pattern.fullmatch(url.hostname or "") is not None
