import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time

import fakes
import psutil
import pytest
from reports import remove_timings

from pytest_asrdiff.backends import hardware
from pytest_asrdiff.errors import BackendError, SettingError
from pytest_asrdiff.runtime.workers import parallel_map

FLAGS = ["--asr=a=py:fakes:LoadCountingASR,b=py:fakes:perfect", "--asr-limit=40"]


@pytest.fixture
def transcribe_with(make_session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sessions = []

    def transcribe(name, texts, options="version = 1", **flags):
        config = f'[tool.asrdiff.asr.x]\nspec = "py:fakes:{name}"\n{options}'
        (tmp_path / "pyproject.toml").write_text(config)
        sessions.append(session := make_session(**flags))
        return session.asrs["x"].transcribe_all(map(fakes.voice, texts))

    yield transcribe
    for session in sessions:
        session.close()


def test_report_equals_the_serial_one_even_if_a_process_is_killed(project, monkeypatch):
    monkeypatch.setenv("COUNTED_IN", str(project.path))
    _, serial = project.run_with_report(*FLAGS)
    loads = project.write_file("loads.log", "")
    _, parallel = project.run_with_report(*FLAGS, "--asr-workers=2")
    pids = loads.read_text().split()
    assert len(pids) == len(set(pids)) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    trigger = project.write_file("kill-one", "")
    _, recovered = project.run_with_report(*FLAGS, "--asr-workers=2")
    assert not trigger.exists()
    assert serial["findings"]
    assert remove_timings(serial) == remove_timings(parallel) == remove_timings(recovered)


@pytest.mark.parametrize(("seed", "workers"), [(0, "auto"), (1, "auto"), (2, "2")])
def test_hypotheses_are_independent_of_order_workers_and_cache(transcribe_with, seed, workers):
    rng = random.Random(seed)
    texts = [f"kitchen {rng.randrange(30)}" for _ in range(40)]
    for cache in ("off", "cache", "cache"):
        batch = rng.sample(texts, rng.randrange(1, 40))
        expected = [text.replace("kitchen", "kitten") for text in batch]
        assert transcribe_with("kitten", batch, cache=cache, workers=workers) == expected


@pytest.mark.parametrize("workers", ["auto", "1"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("block_forever", "0.2 s.*`timeout`"),
        ("exit_process", "SystemExit: 0"),
        ("return_none", "not text"),
    ],
)
def test_backend_that_returns_no_text_is_an_error(transcribe_with, workers, fault, reason):
    original_exit = os._exit
    with pytest.raises(BackendError, match=reason):
        transcribe_with(fault, ["hello"], "timeout = 0.2", workers=workers)
    assert os._exit is original_exit


def test_timeout_applies_on_any_thread(transcribe_with):
    errors = []

    def transcribe():
        with pytest.raises(BackendError, match=r"0.1 s.*`timeout`") as caught:
            transcribe_with("block_forever", ["hello"], "timeout = 0.1")
        errors.append(caught.value)

    (thread := threading.Thread(target=transcribe)).start()
    thread.join()
    assert errors


def test_crash_is_an_error_and_loses_no_completed_transcript(transcribe_with, tmp_path):
    texts = [f"utterance {n}" for n in range(12)]
    with pytest.raises(BackendError, match="worker process died"):
        transcribe_with("kill_process", [*texts, "crash"], workers="1")
    (tmp_path / "calls.log").write_text("")
    assert transcribe_with("kill_process", texts) == texts
    # Five cached transcripts are verified, and only the one in flight at the crash may be lost.
    assert len((tmp_path / "calls.log").read_text().splitlines()) <= 5 + 1


def test_workers_end_when_the_run_is_killed(project, monkeypatch):
    monkeypatch.setenv("COUNTED_IN", str(project.path))
    loads = project.write_file("loads.log", "")
    project.write_file("pyproject.toml", "[tool.asrdiff]\nworkers = 1")
    # With no main guard, as scripts are written.
    script = "import pytest_asrdiff as ad\nad.load_asr('py:fakes:LoadCountingASR').load()\ninput()"
    with subprocess.Popen(
        [sys.executable, project.write_file("a.py", script)], stdin=subprocess.PIPE
    ) as run:
        while not loads.read_text():
            assert run.poll() is None
            time.sleep(0.05)
        worker = psutil.Process(int(loads.read_text()))
        run.kill()
    deadline = time.monotonic() + 30
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(worker.pid)
            time.sleep(0.05)


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "1000", "tcp://host"])
def test_invalid_workers_value_is_rejected(make_session, value):
    with pytest.raises(SettingError, match="expected auto, 1 to 256"):
        make_session(workers=value)


@pytest.mark.parametrize(
    ("cores", "xdist", "gigabytes", "expected"),
    [
        (2, 1, 20, [1, 1]),
        (2, 2, 20, [1]),
        (64, 1, 200, [8] * 8),
        (16, 2, 5, [4, 4]),
        (4, 1, 0, [4]),
    ],
)
def test_default_concurrency_splits_cores_within_the_memory_limit(
    monkeypatch, cores, xdist, gigabytes, expected
):
    memory = psutil.virtual_memory()._replace(available=gigabytes << 30)
    monkeypatch.setattr("loky.cpu_count", lambda: cores)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", str(xdist))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    concurrency = hardware.get_max_concurrency()
    results = parallel_map(lambda _: hardware.get_thread_cores(), range(concurrency), concurrency)
    assert list(results) == expected


def test_slow_item_does_not_idle_other_threads():
    last_item_ran = threading.Event()

    def process_item(index):
        if index == 2000:
            last_item_ran.set()
        return index > 0 or last_item_ran.wait(60)

    assert list(parallel_map(process_item, range(2001), 2)) == [True] * 2001


def test_error_behind_a_slow_item_stops_the_rest():
    started, has_failed = [], threading.Event()

    def process_item(index):
        started.append(index)
        if index == 1:
            has_failed.set()
            raise ValueError(index)
        has_failed.wait(60)
        time.sleep(0.5)

    with pytest.raises(ValueError, match="1"):
        list(parallel_map(process_item, range(1000), 2))
    assert set(started) <= {0, 1}


def test_ctrl_c_stops_the_rest():
    started = []

    def process_item(index):
        started.append(index)
        if index == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    # Python discards an interrupt that arrives in a finalizer, such as an earlier Session's.
    gc.collect()
    # A background job inherits SIG_IGN.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(parallel_map(process_item, range(1000), 2))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert len(started) < 20
