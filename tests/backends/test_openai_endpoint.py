import socket
import threading

import fakes
import numpy as np
import pytest
from loopback import Reply, reply_in_order

import pytest_asrdiff as ad
from pytest_asrdiff.backends import http
from pytest_asrdiff.errors import BackendError, SettingError
from pytest_asrdiff.types import from_wav

SAMPLES = fakes.voice("hello")
HELLO = Reply({"text": " hello\n"})


@pytest.mark.models
def test_served_model_equals_the_local_model(start_server, load_backend, real_models):
    def handle_request(request):
        return Reply({"text": served_asr.transcribe(from_wav(request.form["file"]))})

    served_asr = ad.load_asr("wav2vec")
    utterances = real_models.tts.speak_all(
        ["Where did I park the car?", "Turn off the kitchen lights."]
    )
    hypotheses = load_backend(
        "asr", f"openai:{start_server(handle_request).url}", concurrency=1
    ).transcribe_all(utterances)
    assert hypotheses == real_models.asr.transcribe_all(utterances)
    assert "KITCHEN" in hypotheses[1]


@pytest.mark.parametrize(
    ("template", "path"),
    [
        ("{host}", "/v1/audio/transcriptions"),
        ("http://{host}/", "/v1/audio/transcriptions"),
        ("http://{host}/openai/v1/", "/openai/v1/audio/transcriptions"),
        ("http://{host}/inference", "/inference"),
        (
            "{host}/openai/deployments/asr?api-version=1",
            "/openai/deployments/asr/audio/transcriptions?api-version=1",
        ),
        ("http://{host}/@cf/run?keywords=a,b&max_tokens=9", "/@cf/run?keywords=a,b&max_tokens=9"),
    ],
)
def test_request_path_and_form(start_server, load_backend, template, path):
    server = start_server(reply_in_order(HELLO))
    spec = "openai:" + template.format(host=server.url.removeprefix("http://"))
    assert load_backend("asr", spec, {"language": "de-AT"}, model="large")(SAMPLES) == "hello"
    (request,) = server.requests
    form = request.form
    assert request.path == path
    assert np.array_equal(from_wav(form.pop("file")), SAMPLES)
    assert form == {"model": b"large", "language": b"de", "response_format": b"json"}


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "http://localhost:80,whisper"])
def test_invalid_url_is_rejected(load_backend, url):
    with pytest.raises(SettingError, match="not an HTTP URL"):
        load_backend("asr", f"openai:{url}")


def test_requests_are_concurrent(start_server, load_backend):
    barrier = threading.Barrier(6, timeout=30)

    def handle_request(request):
        barrier.wait()
        return Reply({"text": fakes.perfect(from_wav(request.form["file"]))})

    asr = load_backend("asr", f"openai:{start_server(handle_request).url}", concurrency=6)
    assert asr.transcribe_all(map(fakes.voice, "abcdef")) == list("abcdef")


def test_transient_failures_are_retried_with_capped_backoff(
    start_server, load_backend, sleep_durations
):
    busy = [Reply(b"", 429, {"Retry-After": delay}) for delay in ("7", "86400", "soon")]
    server = start_server(reply_in_order(Reply(b"", 500), *busy, HELLO))
    assert load_backend("asr", f"openai:{server.url}", retries=4)(SAMPLES) == "hello"
    assert sleep_durations == [0.5, 7, 120, 4]


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Retry-After": "90"}, 90),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "3", "retry-after-ms": "2500"}, 2.5),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, 120),
        *(({"Retry-After": value}, 0.5) for value in ("nan", "-5")),
    ],
)
def test_retry_after_sets_the_delay(start_server, load_backend, sleep_durations, headers, expected):
    server = start_server(reply_in_order(Reply(b"", 503, headers), HELLO))
    assert load_backend("asr", f"openai:{server.url}")(SAMPLES) == "hello"
    assert sleep_durations == [expected]


DROPPED_REPLIES = {
    "before the headers": None,
    "in the body": Reply(b'{"text": "hel"}', 200, {"Content-Length": "99"}),
    "in a chunk": Reply(b'ff\r\n{"text": "hel"}', 200, {"Transfer-Encoding": "chunked"}),
    "between chunks": Reply(b'f\r\n{"text": "hel"}\r\n', 200, {"Transfer-Encoding": "chunked"}),
}


@pytest.mark.parametrize("has_tls", [False, True])
@pytest.mark.parametrize("drop", DROPPED_REPLIES)
def test_dropped_connection_is_retried(
    start_server, load_backend, sleep_durations, tls_context, monkeypatch, tmp_path, drop, has_tls
):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "issuer.pem"))
    handler = reply_in_order(DROPPED_REPLIES[drop], HELLO)
    server = start_server(handler, tls_context if has_tls else None)
    assert load_backend("asr", f"openai:{server.url}")(SAMPLES) == "hello"
    first, second = server.requests
    assert first.fields == second.fields


def test_refused_connection_is_retried(load_backend, sleep_durations):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        asr = load_backend("asr", f"openai:127.0.0.1:{bound_socket.getsockname()[1]}", retries=8)
        with pytest.raises(BackendError, match=r"after 9 attempts, .*refused"):
            asr(SAMPLES)
    assert sleep_durations == [0.5, 1, 2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize(
    ("reply", "attempts", "message"),
    [
        (Reply(b"overloaded", 503), 3, 'after 3 attempts, .* HTTP 503: "overloaded"'),
        (Reply(b"", 408), 3, "after 3 attempts, .* HTTP 408"),
        (Reply(b"no such model", 404), 1, "HTTP 404: .*no such model.*`model`"),
        (Reply(b"", 307, {"Location": "/elsewhere"}), 1, "redirect to .*/elsewhere"),
        (Reply(b'{"te', 200, {"Content-Length": "99"}), 3, "connection to .* failed"),
        (Reply({"error": "failed to read"}), 1, "no transcript: .*failed to read"),
        (Reply({"text": "", "error": "failed"}), 1, "no transcript"),
        (Reply({"text": None}), 1, "no transcript"),
        (Reply(b"<html>Sign in</html>"), 1, "no transcript"),
        (Reply(b""), 1, "no transcript"),
    ],
)
def test_failure_raises_backend_error(
    start_server, load_backend, sleep_durations, reply, attempts, message
):
    server = start_server(reply_in_order(reply))
    with pytest.raises(BackendError, match=message):
        load_backend("asr", f"openai:{server.url}", retries=2)(SAMPLES)
    assert len(server.requests) == attempts


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" Switch the tele\nvision\n on.\n", "Switch the television on."), ("one\ntwo\n", "one two")],
)
def test_whisper_cpps_line_breaks_split_no_word(start_server, load_backend, text, expected):
    hypothesis = load_backend(
        "asr", f"openai:{start_server(reply_in_order(Reply({'text': text}))).url}"
    )(SAMPLES)
    assert hypothesis.split() == expected.split()


def test_root_cause_excludes_the_callers_exception(start_server, sleep_durations):
    server = start_server(reply_in_order(Reply(b'{"te', 200, {"Content-Length": "99"})))
    try:
        raise TimeoutError("unrelated")
    except TimeoutError:
        with pytest.raises(BackendError, match="IncompleteRead"):
            http.send_post(server.url, timeout=30, retries=1, fixes={}, data=b"x")


def test_empty_transcript_is_valid(start_server, load_backend):
    assert (
        load_backend("asr", f"openai:{start_server(reply_in_order(Reply({'text': ''}))).url}")(
            SAMPLES
        )
        == ""
    )


@pytest.mark.parametrize("stall", ["before the headers", "in the body", "trickling"])
def test_stalled_server_times_out(start_server, load_backend, sleep_durations, stall):
    finished = threading.Event()

    def generate_body():
        while not finished.wait(0.02):
            yield b" " if stall == "trickling" else b""

    def handle_request(request):
        if stall == "before the headers":
            finished.wait()
        return Reply(generate_body())

    asr = load_backend("asr", f"openai:{start_server(handle_request).url}", timeout=0.2, retries=1)
    try:
        with pytest.raises(BackendError, match=r"after 2 attempts, .* timed out.*`timeout`"):
            asr(SAMPLES)
    finally:
        finished.set()


def test_tls_is_verified(start_server, load_backend, tls_context, monkeypatch, tmp_path):
    asr = load_backend("asr", f"openai:{start_server(reply_in_order(HELLO), tls_context).url}")
    with pytest.raises(BackendError, match="REQUESTS_CA_BUNDLE"):
        asr(SAMPLES)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "issuer.pem"))
    assert asr(SAMPLES) == "hello"


@pytest.mark.parametrize(("seconds", "options"), [(601, {}), (40, {"max-seconds": 30})])
def test_audio_over_the_limit_is_split_at_a_pause(start_server, load_backend, seconds, options):
    samples = np.full(seconds * 16000, 0.25, np.float32)
    samples[len(samples) // 2 :][:16000] = 0
    server = start_server(reply_in_order(Reply({"text": "one"}), Reply({"text": "two"})))
    assert load_backend("asr", f"openai:{server.url}", **options)(samples) == "one two"
    first, second = (from_wav(r.body[r.body.index(b"RIFF") :]) for r in server.requests)
    assert first[-1] == second[0] == 0
    assert np.array_equal(np.concatenate([first, second]), samples)


def test_persistent_cache_requires_a_version(start_server, load_backend):
    server = start_server(reply_in_order(HELLO))
    utterances = [np.tile(SAMPLES, count) for count in range(1, 9)]
    request_counts = []
    for options in ({}, {}, {"version": 1}, {"version": 1}, {"version": 1, "model": "other"}):
        load_backend("asr", f"openai:{server.url}", **options).transcribe_all(utterances)
        request_counts.append(len(server.requests))
    assert np.diff([0, *request_counts]).tolist() == [8, 8, 8, 5, 8]


def test_another_model_behind_the_same_version_invalidates_the_cache(start_server, load_backend):
    utterances = [np.tile(SAMPLES, count) for count in range(1, 9)]
    server = start_server(reply_in_order(*[Reply({"text": "old"})] * 8, Reply({"text": "new"})))
    for expected in ("old", "new"):
        asr = load_backend("asr", f"openai:{server.url}", version=1)
        assert asr.transcribe_all(utterances) == [expected] * 8
