"""A get_real_path Dask scheduler and two worker processes, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import fakes
import pytest
from distributed import Client, LocalCluster
from reports import remove_timings

from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.runtime import workers

FLAGS = ["--asr=a=py:fakes:LoadCountingASR,b=py:fakes:perfect", "--asr-limit=40"]
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def worker_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def cluster(worker_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COUNTED_IN", str(worker_directory))
        patch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
        with LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=str(worker_directory), **LOOPBACK
        ) as cluster:
            yield cluster


@pytest.fixture
def load_on_cluster(make_session, cluster):
    sessions = []

    def load(spec, address=cluster.scheduler_address):
        sessions.append(make_session(workers=address, cache="off"))
        return sessions[-1].load_asr(spec)

    yield load
    for session in sessions:
        session.close()


def test_report_equals_the_serial_one_even_if_a_worker_is_killed(
    project, cluster, worker_directory
):
    dask_flags = [*FLAGS, f"--asr-workers={cluster.scheduler_address}"]
    _, parallel = project.run_with_report(*dask_flags, subprocess=True)
    pids = (worker_directory / "loads.log").read_text().split()
    assert len(pids) == len(set(pids)) == 2
    _, serial = project.run_with_report(*FLAGS, subprocess=True)
    (worker_directory / "kill-one").touch()
    _, recovered = project.run_with_report(*dask_flags, subprocess=True)
    assert not (worker_directory / "kill-one").exists()
    assert serial["findings"]
    assert remove_timings(serial) == remove_timings(parallel) == remove_timings(recovered)


def test_workers_reimport_user_code_for_each_run(load_on_cluster, tmp_path):
    (tmp_path / "evolving.py").write_text("from evolving_part import transcribe")
    for hypothesis in ("old", "newer"):
        (tmp_path / "evolving_part.py").write_text(
            f"def transcribe(samples): return {hypothesis!r}"
        )
        audios = [fakes.voice(str(n)) for n in range(8)]
        assert load_on_cluster("py:evolving:transcribe").transcribe_all(audios) == [hypothesis] * 8


def test_worker_with_different_code_is_rejected(load_on_cluster, tmp_path):
    (tmp_path / "drifting.py").write_text("def transcribe(samples): return 'one'")
    asr = load_on_cluster("py:drifting:transcribe")
    assert asr._backend_spec.fingerprint["code"]
    (tmp_path / "drifting.py").write_text("def transcribe(samples): return 'another'")
    with pytest.raises(BackendError, match="its `code` is"):
        asr.transcribe(fakes.voice("hello"))


def test_no_scheduler_or_no_worker_is_an_error(load_on_cluster, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        asr = load_on_cluster("py:fakes:perfect", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(BackendError, match=r"--asr-workers=tcp://127.0.0.1"):
            asr.transcribe(fakes.voice("hello"))
    monkeypatch.undo()
    monkeypatch.setattr(workers, "_NO_WORKER_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(workers, "_POLL_INTERVAL_SECONDS", 0.1)
    with LocalCluster(n_workers=0, **LOOPBACK) as empty:
        asr = load_on_cluster("py:fakes:perfect", empty.scheduler_address)
        with pytest.raises(BackendError, match="has had no worker"):
            asr.transcribe(fakes.voice("hello"))
        asr.session.close()


@pytest.mark.models
def test_model_files_are_uploaded_to_workers_that_lack_them(
    load_on_cluster, make_session, cluster, worker_directory, tmp_path, speech_directory
):
    local_asr = make_session().load_asr("whisper-tiny")
    shutil.copytree(local_asr._backend._weights.fetch(), tmp_path / "model")
    asr, audio = load_on_cluster("hf:./model"), min(speech_directory.rglob("*.flac"))

    def hide_directory(directory):
        from pytest_asrdiff.config.spec import Spec

        get_real_path = Spec.path.fget
        Spec.path = property(
            lambda spec: Path(str(get_real_path(spec)).replace(directory, "/absent"))
        )

    with Client(cluster, set_as_default=False) as client:
        client.run(hide_directory, str(tmp_path))
    assert asr.transcribe(audio) == local_asr.transcribe(audio)
    assert list(worker_directory.rglob("model.safetensors"))
    asr.session.close()
    assert not list(worker_directory.rglob("model.safetensors"))


def test_slurm_example_runs_with_a_stub_sbatch(project, monkeypatch):
    example = Path(__file__).parents[2] / "examples" / "slurm.py"
    # As the get_real_path one does, it reads the script at once: Dask deletes it after submitting.
    sbatch = '#!/bin/bash\njob=$(<"$1")\nsetsid bash -c "$job" &>>jobs.log &\necho "Job $!"\n'
    project.write_file("bin/sbatch", sbatch).chmod(0o755)
    project.write_file("bin/scancel", '#!/bin/bash\nkill -- "-$1"\n').chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("DASK_JOBQUEUE__SLURM__INTERFACE", "lo")
    flags = ["--asr=py:fakes:kitten", "--tts=py:fakes:voice", "-k", "accuracy", "--asr-max-wer=0"]
    run = subprocess.run(
        [sys.executable, example, *flags], capture_output=True, text=True, timeout=300
    )
    assert "Dask at tcp://127.0.0.1" in run.stdout
    assert (run.returncode, "1 failed" in run.stdout, "kitten" in run.stdout) == (1, True, True)
