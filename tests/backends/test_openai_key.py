import json
import secrets
from urllib.parse import quote

import fakes
import pytest
import requests
from backend_helpers import format_table
from loopback import Reply, reply_in_order

from pytest_asrdiff.errors import BackendError, SettingError

SAMPLES = fakes.voice("hello")
HELLO = Reply({"text": "hello"})
HALVES = secrets.token_hex(8), secrets.token_hex(8)
KEY = "sk-{}/{}".format(*HALVES)


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai-alone")


def test_key_is_sent_only_when_named(start_server, load_backend):
    server = start_server(reply_in_order(HELLO))
    load_backend("asr", f"openai:{server.url}")(SAMPLES)
    load_backend("asr", f"openai:{server.url}", api_key_env="MY_KEY")(SAMPLES)
    assert [r.headers["Authorization"] for r in server.requests] == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize(
    ("url", "header"),
    [
        ("api.openai.com", "Bearer sk-for-openai-alone"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com.example/v1", None),
    ],
)
def test_default_key_is_sent_only_to_openai(load_backend, monkeypatch, url, header):
    def record_header(session, request, **_):
        sent_headers.append(request.headers.get("Authorization"))
        raise requests.ConnectionError

    sent_headers = []
    monkeypatch.setattr(requests.Session, "send", record_header)
    with pytest.raises(BackendError, match="connection"):
        load_backend("asr", f"openai:{url}")(SAMPLES)
    assert sent_headers == [header]


@pytest.mark.parametrize(
    ("variable", "message"),
    [("NO_KEY", "NO_KEY is unset"), (KEY, "never the key"), ("TWO_LINES", "a line break")],
    ids=["unset", "the key as the name", "two lines"],
)
def test_invalid_variable_is_a_usage_error(project, monkeypatch, variable, message):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\n{KEY}")
    project.write_file(
        "pyproject.toml", format_table("asr", "openai:localhost:1", api_key_env=variable)
    )
    line = project.get_usage_error()
    assert message in line
    assert HALVES[0] not in line


ECHOES = {
    "whole": Reply({"error": f"bad key {KEY}"}, 401),
    "escaped": Reply(json.dumps(KEY).replace("/", "\\/").encode(), 500),
    "truncated": Reply(b"x " * 138 + KEY.encode(), 400),
    "redirect": Reply(b"", 302, {"Location": f"/login?from={quote(KEY, safe='')}"}),
    "transcript": Reply({"text": f"hello {KEY}"}),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_echoed_key_reaches_no_output(project, start_server, echo):
    server = start_server(reply_in_order(ECHOES[echo]))
    options = {"api_key_env": "MY_KEY", "retries": 0, "version": 1}
    project.write_file("pyproject.toml", format_table("asr", f"openai:{server.url}", **options))
    project.write_file("test_it.py", "def test_it(asr, tts):\n    print(asr(tts('hello')))")
    verbose_flags = [
        "--showlocals",
        "--full-trace",
        "-vv",
        "--log-level=DEBUG",
        "--junitxml=junit.xml",
    ]
    result = project.run(*verbose_flags, "--asr-report=out", "--asr-cache=cache")
    result.assert_outcomes(failed=1)
    assert "[hidden]" in result.stdout.str()
    for file in filter(lambda path: path.is_file(), project.path.rglob("*")):
        assert not any(half.encode() in file.read_bytes() for half in HALVES), file
    assert not any(half in result.stdout.str() + result.stderr.str() for half in HALVES)


def test_ctrl_c_shows_no_key(load_backend, monkeypatch):
    def raise_interrupt(session, request, **_):
        headers = dict(request.headers)  # noqa: F841 (as http.client holds them)
        raise KeyboardInterrupt

    monkeypatch.setattr(requests.Session, "send", raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        load_backend("asr", "openai:localhost:1", api_key_env="MY_KEY")(SAMPLES)
    assert HALVES[0] not in str(caught.getrepr(showlocals=True, tbfilter=False))


def test_dummy_key_may_occur_in_a_transcript(start_server, load_backend, monkeypatch):
    monkeypatch.setenv("MY_KEY", "EMPTY")
    server = start_server(reply_in_order(Reply({"text": "AN EMPTY ROOM"})))
    assert (
        load_backend("asr", f"openai:{server.url}", api_key_env="MY_KEY")(SAMPLES)
        == "AN EMPTY ROOM"
    )


@pytest.mark.parametrize(
    "spec",
    [
        "openai:http://me:hunter2@localhost/v1",
        "prod=openai:hunter2@localhost",
        "openai:https://me:hunter2/x,y@localhost",
        "openai:http://localhost/v1?api-version=1&API%5FKEY=hunter2",
        ",openai:http://localhost/v1?access_token=hunter2",
        "opnai:http://me:hunter2@localhost",
        "https://me:hunter2@localhost",
    ],
)
def test_url_with_credentials_is_rejected_without_printing_them(project, make_session, spec):
    line = project.get_usage_error(f"--asr={spec}")
    assert "api-key-env" in line
    assert "hunter2" not in line
    with pytest.raises(SettingError, match="contains credentials"):
        make_session().load_asr(spec.lstrip(","))
