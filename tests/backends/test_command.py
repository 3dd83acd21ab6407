import shlex
import sys

import fakes
import numpy as np
import pytest
from filelock import FileLock

from pytest_asrdiff.errors import AsrdiffError, BackendError
from pytest_asrdiff.types import to_wav

SAMPLES = fakes.voice("hello")
PYTHON = f"{shlex.quote(sys.executable)} -S"


@pytest.fixture
def write_script(tmp_path):
    def write_file(code, arguments=""):
        (tmp_path / "my script.py").write_text(f"import os, sys\n{code}")
        return f"cmd:{PYTHON} 'my script.py' {arguments}"

    return write_file


@pytest.mark.models
def test_real_engine_runs_as_a_program(load_backend, real_models, tmp_path):
    pytest.importorskip("pocketsphinx")
    (tmp_path / "transcribe.py").write_text(
        "import sys, pocketsphinx\n"
        "decoder = pocketsphinx.Decoder()\n"
        "decoder.start_utt()\n"
        "decoder.process_raw(open(sys.argv[1], 'rb').read()[44:], full_utt=True)\n"
        "decoder.end_utt()\n"
        "print(decoder.hyp().hypstr)"
    )
    asr = load_backend("asr", f"cmd:{shlex.quote(sys.executable)} transcribe.py")
    assert "kitchen" in asr(real_models.tts("Turn off the kitchen lights."))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a,b '$HOME;' '|'", "a,b $HOME; | audio.wav"),
        ("{audio} -l {language}", "audio.wav -l de"),
        ("--lang={lang} {wav}", "--lang=de audio.wav"),
    ],
)
def test_arguments_are_split_and_substituted(load_backend, write_script, arguments, expected):
    spec = write_script("print(*map(os.path.basename, sys.argv[1:]), sep='\\r\\n')", arguments)
    assert load_backend("asr", spec, {"language": "de-AT"})(SAMPLES) == expected


def test_program_in_the_base_directory_receives_the_audio(load_backend, tmp_path):
    (tmp_path / "transcribe").write_text('#!/bin/sh\ncp "$1" received.wav; echo café')
    with pytest.raises(BackendError, match="chmod"):
        load_backend("asr", "cmd:./transcribe")
    (tmp_path / "transcribe").chmod(0o755)
    assert load_backend("asr", "cmd:./transcribe")(SAMPLES) == "café"
    assert (tmp_path / "received.wav").read_bytes() == to_wav(SAMPLES)


@pytest.mark.parametrize(
    ("role", "command", "message"),
    [
        ("asr", "no-such-program", "'no-such-program' is not found"),
        ("asr", "cat 'x", "quotes"),
        ("asr", "cat {audio} | head", "needs a shell"),
        ("asr", "cat {nope}", "Known: {audio}, {language}"),
        ("tts", "sh -c 'say {text}'", "could be read as code"),
    ],
)
def test_invalid_command_is_rejected_at_load(load_backend, role, command, message):
    with pytest.raises(AsrdiffError, match=message):
        load_backend(role, f"cmd:{command}")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('hello'); sys.exit('log ' * 999 + 'no model')", "status 1.*log no model"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("os.write(1, 'café'.encode('latin-1'))", "not UTF-8"),
        ("os.write(1, 'hello'.encode('utf-16-le'))", "not UTF-8"),
        ("os.write(2, b'wrote out.txt')", "printed nothing.*wrote out.txt"),
    ],
)
def test_failure_raises_backend_error(load_backend, write_script, code, message):
    utterance = load_backend("tts", "py:fakes:voice")("hello")
    with pytest.raises(BackendError, match=message):
        load_backend("asr", write_script(code))(utterance)


def test_timeout_kills_child_processes(load_backend, tmp_path):
    (tmp_path / "hold.py").write_text(
        "import fcntl, time\nlock = open('lock', 'w')\nfcntl.flock(lock, fcntl.LOCK_EX)\n"
        "time.sleep(60)"
    )
    spec = f"cmd:sh -c {shlex.quote(f'echo loading >&2; {PYTHON} hold.py & wait')}"
    with pytest.raises(BackendError, match=r"timed out after 1 s.*loading"):
        load_backend("asr", spec, timeout=1)(SAMPLES)
    with FileLock(tmp_path / "lock", timeout=10):
        pass


def test_persistent_cache_requires_a_version(load_backend, write_script):
    spec = write_script("print('hello')")
    call_counts = []
    for options in ({}, {}, {"version": 1}, {"version": 1}, {"version": 2}):
        asr = load_backend("asr", spec, **options)
        asr(SAMPLES)
        call_counts.append(len(asr.session.log.calls))
    assert call_counts == [1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "text", "audio"),
    [
        ("", "input()", "os.write(1, wav)"),
        ("{text} {audio}", "sys.argv[1]", "open(sys.argv[2], 'wb').write(wav)"),
        ("--say={text} {out}", "sys.argv[1][6:]", "open(sys.argv[2] + '.x', 'wb').write(wav)"),
        ("", "input()", "print('voice.wav')"),
    ],
)
def test_tts_input_and_output_modes(load_backend, write_script, tmp_path, arguments, text, audio):
    (tmp_path / "voice.wav").write_bytes(to_wav(SAMPLES))
    code = f"open('received', 'wb').write({text}.encode()); wav = open('voice.wav', 'rb').read()"
    sentence = """It's "café" {audio}; $(time)"""
    utterance = load_backend("tts", write_script(f"{code}; {audio}", arguments))(sentence)
    assert (tmp_path / "received").read_bytes().decode() == sentence
    assert np.array_equal(utterance.audio.samples(), SAMPLES)


def test_text_is_never_parsed_as_an_option(load_backend, write_script, tmp_path):
    (tmp_path / "voice.wav").write_bytes(to_wav(SAMPLES))
    code = "import argparse; p = argparse.ArgumentParser(); p.add_argument('text'); p.parse_args()"
    utterance = load_backend("tts", write_script(f"{code}; print('voice.wav')", "{text}"))("--help")
    assert np.array_equal(utterance.audio.samples(), SAMPLES)


@pytest.mark.parametrize("code", ["pass", "print('done')", "open(sys.argv[1], 'w')"])
def test_tts_without_audio_is_an_error(load_backend, write_script, code):
    with pytest.raises(BackendError, match=r"no usable audio.*no licence"):
        load_backend("tts", write_script(f"os.write(2, b'no licence'); {code}", "{audio}"))("hello")
