"""Form fields, and the defaults for each service. Only loopback servers are contacted."""

import secrets

import fakes
import pytest
import requests
from backend_helpers import format_table
from loopback import Reply, Request, reply_in_order

from pytest_asrdiff.errors import BackendError, SettingError

SAMPLES = fakes.voice("hello")
HELLO = Reply({"text": "hello"})
SECRET = secrets.token_hex(12)
AZURE = "https://acme.openai.azure.com"


class Intercepted(BaseException):
    """Ends a call before it opens a connection."""


@pytest.fixture
def capture_request(load_backend, monkeypatch):
    """Return the request for a URL and options, which is never sent."""

    def raise_intercepted(session, request, **_):
        captured.append(Request(request.url, request.headers, request.body))
        raise Intercepted

    def capture_request(url, flags=(), **options):
        with pytest.raises(BackendError, match="Intercepted"):
            load_backend("asr", f"openai:{url}", flags, **options)(SAMPLES)
        return captured.pop()

    captured = []
    monkeypatch.setattr(requests.Session, "send", raise_intercepted)
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-openai")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "key-of-azure")
    monkeypatch.setenv("ENTRA_TOKEN", "eyJ0.e30.c2ln")
    return capture_request


def get_text_fields(request):
    fields = [(name, value) for name, value in request.fields if name != "file"]
    return sorted(f"{name}={value.decode()}" for name, value in fields)


def test_fields_are_encoded_as_by_the_openai_client(start_server, load_backend):
    server = start_server(reply_in_order(Reply({"text": "hello", "segments": [{"text": "x"}]})))
    form = {
        "temperature": 0.2,
        "temperature-inc": 0,
        "token_timestamps": True,
        "stream": False,
        "response-format": "verbose_json",
        "keywords": ["AC-42", "Zoë"],
        "timestamp_granularities[]": ["word"],
        "chunking-strategy": {"type": "server_vad", "prefix-padding-ms": 300},
        "boost[e-mail]": 2,
    }
    asr = load_backend("asr", f"openai:{server.url}", prompt='Tür "eins"\nzwei', form=form)
    assert asr(SAMPLES) == "hello"
    assert get_text_fields(*server.requests) == [
        "boost[e-mail]=2",
        "chunking_strategy[prefix_padding_ms]=300",
        "chunking_strategy[type]=server_vad",
        "keywords[]=AC-42",
        "keywords[]=Zoë",
        "language=en",
        'prompt=Tür "eins"\nzwei',
        "response_format=verbose_json",
        "stream=false",
        "temperature=0.2",
        "temperature_inc=0",
        "timestamp_granularities[]=word",
        "token_timestamps=true",
    ]


@pytest.mark.parametrize(
    ("url", "language", "options", "expected"),
    [
        ("api.openai.com", "de-AT", {}, "languages[]=de model=gpt-transcribe"),
        ("eu.api.openai.com/v1", "fil", {}, "languages[]=tl model=gpt-transcribe"),
        ("api.openai.com", "jv", {}, "languages[]=jv model=gpt-transcribe"),
        ("api.openai.com", "jv", {"model": "whisper-1"}, "language=jw model=whisper-1"),
        ("api.openai.com", "en", {"form": {"languages": []}}, "model=gpt-transcribe"),
        (
            "localhost",
            "en",
            {"form": {"model": "gpt-transcribe", "languages": ["de", "zh-tw"]}},
            "languages[]=de languages[]=zh-tw model=gpt-transcribe",
        ),
        ("localhost", "en", {"model": "x/gpt-transcribe"}, "languages[]=en model=x/gpt-transcribe"),
        ("localhost", "nb-NO", {}, "language=no"),
        ("localhost", "en", {"language": "fil"}, "language=tl"),
        ("localhost", "nb", {"form": {"language": "nb"}}, "language=nb"),
        (
            f"{AZURE}/openai/deployments/gpt-transcribe?api-version=1",
            "en",
            {},
            "languages[]=en model=gpt-transcribe",
        ),
    ],
)
def test_model_and_language_fields(capture_request, url, language, options, expected):
    fields = get_text_fields(capture_request(url, {"language": language}, **options))
    assert fields == [*expected.split(), "response_format=json"]


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        (AZURE, {}, {"api-key": "key-of-azure"}),
        ("acme.cognitiveservices.azure.com/openai/v1/", {}, {"api-key": "key-of-azure"}),
        (AZURE, {"api-key-env": "ENTRA_TOKEN"}, {"Authorization": "Bearer eyJ0.e30.c2ln"}),
        (AZURE, {"api-key-header": "Authorization"}, {"Authorization": "Bearer key-of-azure"}),
        ("http://acme.openai.azure.com", {}, {}),
        (f"{AZURE}.example/openai/v1", {}, {}),
        (
            "localhost/openai/v1",
            {"api-key-env": "OPENAI_API_KEY", "api-key-header": "api-key"},
            {"api-key": "key-of-openai"},
        ),
    ],
)
def test_azure_path_and_key_header(capture_request, url, options, expected):
    request = capture_request(url, model="asr", **options)
    assert request.path.endswith("/openai/v1/audio/transcriptions")
    names = {"api-key", "Authorization"} & {*request.headers}
    assert {name: request.headers[name] for name in names} == expected


def test_gateway_with_an_azure_path_gets_the_azure_header(start_server, load_backend, monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    server = start_server(reply_in_order(HELLO))
    path = "/openai/deployments/asr/audio/transcriptions?api-version=2025-03-01-preview"
    assert load_backend("asr", f"openai:{server.url}{path}", api_key_env="MY_KEY")(SAMPLES)
    ((actual_path, headers, _),) = server.requests
    assert (actual_path, headers["api-key"], headers["Authorization"]) == (path, SECRET, None)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("localhost", {"form": {"temprature": 0}}, "Did you mean 'temperature'"),
        ("api.openai.com", {"form": {"hotwords": "a"}}, "Did you mean 'keywords'"),
        ("localhost", {"form": {"prompt": "a"}, "prompt": "b"}, "conflicts with .* `prompt`"),
        ("localhost", {"form": {"languages": ["de"]}, "language": "de"}, "sets the language"),
        ("localhost", {"form": {"file": "a.wav"}}, "replace the utterance's audio"),
        *(
            ("localhost", {"form": {"response-format": name}}, "not a plain transcript")
            for name in ("text", "srt", "vtt", "diarized_json")
        ),
        ("localhost", {"form": {"stream": True}}, "not a plain transcript"),
        ("localhost", {"form-env": {"stream": "PATH"}}, "conflicts with a regular field"),
        ("localhost", {"form-env": {"hotwords": "PATH"}}, "is for credentials"),
        ("localhost", {"form-env": {"token": "NO_SUCH_VARIABLE"}}, "unset or empty"),
        ("localhost", {"api-key-header": "api-key"}, "there is no key"),
        ("localhost", {"api-key-header": "a: b"}, "api-key-header"),
        (AZURE, {}, "Azure needs a deployment"),
        (f"{AZURE}/openai/deployments/asr", {}, "api-version"),
    ],
)
def test_invalid_option_is_rejected_before_any_request(load_backend, url, options, message):
    with pytest.raises(SettingError, match=message):
        load_backend("asr", f"openai:{url}", **options)


def test_options_extend_the_released_identity(load_backend):
    def get_identity(**options):
        asr = load_backend("asr", "openai:localhost", model="large", version=1, **options)
        return asr.description.identity

    url = "http://localhost/v1/audio/transcriptions"
    assert get_identity() == {"url": url, "model": "large", "language": "None", "version": "1"}
    options = [{}, {"prompt": "a"}, {"prompt": "b"}, {"max-seconds": 30}]
    options += [{"form": {"a": {"b": 1}}}, {"form": {"a": {"b": 2}}}, {"form-env": {"a": "PATH"}}]
    assert len({str(get_identity(**values)) for values in options}) == len(options)


@pytest.mark.parametrize(
    "form",
    [
        {"api-key": SECRET},
        {"extra": {"access_token": SECRET}},
        {"password": [SECRET]},
        {"user": f"sk-1{SECRET}"},
        {"callback": f"https://localhost/?token={SECRET}"},
    ],
)
def test_literal_secret_is_rejected_without_printing_it(project, form):
    project.write_file("pyproject.toml", format_table("asr", "openai:localhost", form=form))
    line = project.get_usage_error()
    assert "form-env" in line
    assert SECRET not in line


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (HELLO, "passed"),
        (Reply({"error": f"invalid tenant {SECRET}"}, 400), "failed"),
        (Reply({"text": f"hello {SECRET}"}), "failed"),
    ],
    ids=["accepted", "echoed in an error", "echoed in the text"],
)
def test_secret_field_reaches_only_the_server(project, start_server, monkeypatch, reply, outcome):
    monkeypatch.setenv("TENANT", SECRET)
    server = start_server(reply_in_order(reply))
    options = {"form_env": {"tenant": "TENANT"}, "form": {"temperature": 0}, "version": 1}
    project.write_file("pyproject.toml", format_table("asr", f"openai:{server.url}", **options))
    project.write_file("corpus.txt", "hello")
    flags = ["--asr-corpus=corpus.txt", "--asr-baseline=asr.json", "--asr-update", "--showlocals"]
    result = project.run(*flags, "--full-trace", "--asr-report=out", "--asr-cache=cache")
    result.assert_outcomes(**{outcome: 1})
    assert server.requests[0].form["tenant"] == SECRET.encode()
    assert (project.path / "asr.json").exists() == (outcome == "passed")
    for file in filter(lambda path: path.is_file(), project.path.rglob("*")):
        assert SECRET.encode() not in file.read_bytes(), file
    assert SECRET not in result.stdout.str() + result.stderr.str()
