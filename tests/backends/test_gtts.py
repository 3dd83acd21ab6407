"""Against a local stub only. Nothing here reaches Google."""

import base64
import io
import json
from urllib.parse import parse_qs

import av
import numpy as np
import pytest
from loopback import Reply, reply_in_order

from pytest_asrdiff.errors import BackendError, SettingError

pytest.importorskip("gtts")

TONE = np.sin(np.arange(16000) / 5, dtype=np.float32) / 2
TWO_CHUNKS = (
    "If you miss the last bus then call me from the station. "
    "The food arrived quickly and everyone agreed that it was delicious."
)


def build_audio_reply(samples):
    mp3 = io.BytesIO()
    with av.open(mp3, "w", format="mp3") as file:
        stream = file.add_stream("mp3", rate=24000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.rate = 16000
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return build_reply(json.dumps([base64.b64encode(mp3.getvalue()).decode()]))


def build_reply(payload):
    line = json.dumps([["wrb.fr", "jQ1olc", payload, None, "generic"]], separators=(",", ":"))
    return Reply(f")]}}'\n\n{len(line)}\n{line}\n".replace("=", "\\\\u003d").encode())


def parse_request(request):
    (call,) = parse_qs(request.body.decode())["f.req"]
    return json.loads(json.loads(call)[0][0][1])[:2]


@pytest.fixture
def start_google(start_server, monkeypatch):
    def start_stub(handler, *tls):
        server = start_server(handler, *tls)
        monkeypatch.setattr("gtts.tts._translate_url", lambda tld, path: f"{server.url}/{path}")
        return server

    return start_stub


@pytest.mark.models
def test_every_chunk_of_a_long_text_is_synthesized(start_google, load_backend, real_models):
    server = start_google(
        lambda request: build_audio_reply(
            real_models.tts(parse_request(request)[0]).audio.samples()
        )
    )
    hypothesis = real_models.asr(load_backend("tts", "gtts")(TWO_CHUNKS))
    assert len(server.requests) == 2
    assert "STATION" in hypothesis
    assert hypothesis.endswith("DELICIOUS")


@pytest.mark.parametrize(
    ("spec", "language", "expected"),
    [("gtts", "de-AT", "de"), ("gtts:zh_tw", "zh", "zh-TW"), ("gtts", "he", "iw")],
)
def test_request_is_retried(start_google, load_backend, sleep_durations, spec, language, expected):
    server = start_google(reply_in_order(Reply(b"", 429), build_audio_reply(TONE)))
    utterance = load_backend("tts", spec, {"language": language})("Tür & Tor")
    assert utterance.audio.seconds == pytest.approx(1, abs=0.1)
    assert list(map(parse_request, server.requests)) == [["Tür & Tor", expected]] * 2


@pytest.mark.parametrize(
    "empty", [build_reply(None), build_reply('[""]'), Reply(b"<html>Consent</html>")]
)
def test_chunk_without_audio_is_an_error(start_google, load_backend, empty):
    start_google(reply_in_order(build_audio_reply(TONE), empty))
    with pytest.raises(BackendError, match="HTTP 200 with no audio"):
        load_backend("tts", "gtts")(TWO_CHUNKS)


def test_tls_is_verified(start_google, load_backend, tls_context):
    start_google(reply_in_order(build_audio_reply(TONE)), tls_context)
    with pytest.raises(BackendError, match="CERTIFICATE_VERIFY_FAILED"):
        load_backend("tts", "gtts")("Hello")


def test_unknown_language_is_rejected(load_backend):
    with pytest.raises(SettingError, match="no language 'xx'"):
        load_backend("tts", "gtts:xx")
