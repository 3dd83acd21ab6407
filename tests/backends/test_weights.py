import subprocess
import sys
from types import SimpleNamespace

import pytest

from pytest_asrdiff.backends.weights import HubWeights, locate_pinned_weights
from pytest_asrdiff.errors import BackendError

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
FETCH_SCRIPT = """
from huggingface_hub import close_session
from pytest_asrdiff.backends.weights import HubWeights

weights = HubWeights("openai/whisper-tiny", None, "config.json", lambda _: ["config.json"])
close_session()  # As when the connection has gone idle since the plan was made.
weights.fetch()
"""


@pytest.mark.models
def test_download_works_with_a_huge_etag_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "999999999")
    subprocess.run([sys.executable, "-c", FETCH_SCRIPT], check=True, timeout=600)
    assert [path.name for path in tmp_path.rglob("snapshots/*/*")] == ["config.json"]
    assert list(tmp_path.rglob("refs/main"))


@pytest.fixture
def add_snapshot(tmp_path, monkeypatch):
    """Add a commit of example/model to an offline hub cache, and point `main` at it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def write_snapshot(commit, name):
        repository = tmp_path / "models--example--model"
        snapshot = repository / "snapshots" / commit
        snapshot.mkdir(parents=True)
        (snapshot / name).touch()
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return snapshot

    return write_snapshot


def locate_example():
    return HubWeights("example/model", None, "config.json", lambda names: names)


def test_offline_uses_the_last_downloaded_commit(add_snapshot):
    add_snapshot(OLD_COMMIT, "config.json")
    snapshot = add_snapshot(NEW_COMMIT, "config.json")
    weights = locate_example()
    assert (weights.identity, weights.fetch()) == (f"example/model@{NEW_COMMIT}", snapshot)


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_offline_without_the_required_file_is_an_error(add_snapshot, has_snapshot):
    if has_snapshot:
        add_snapshot(OLD_COMMIT, "README.md")
    with pytest.raises(BackendError, match="example/model is not downloaded"):
        locate_example()


@pytest.mark.parametrize(
    ("commit", "name"),
    [(OLD_COMMIT, "config.json"), (NEW_COMMIT, "README.md")],
    ids=["stale", "partial"],
)
def test_failed_download_never_falls_back_to_other_files(add_snapshot, monkeypatch, commit, name):
    add_snapshot(commit, name)
    info = SimpleNamespace(sha=NEW_COMMIT, siblings=[SimpleNamespace(rfilename="config.json")])
    with monkeypatch.context() as online:
        online.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: info)
        online.setattr(
            "huggingface_hub.get_hf_file_metadata", lambda *_, **__: SimpleNamespace(size=7)
        )
        weights = locate_example()
    assert weights.download_bytes == 7
    with pytest.raises(BackendError, match="example/model"):
        weights.fetch()


def test_pinned_identity_survives_a_later_download(add_snapshot):
    add_snapshot(OLD_COMMIT, "first.onnx")
    add_snapshot(NEW_COMMIT, "second.onnx")
    weights = locate_pinned_weights("example/model", ["first.onnx"])
    assert weights.identity == f"example/model@{OLD_COMMIT}"


@pytest.mark.models
def test_fetch_file_downloads_an_unselected_file(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    weights = HubWeights("openai/whisper-tiny", None, "config.json", lambda _: ["config.json"])
    snapshot = weights.fetch()
    assert not (snapshot / "generation_config.json").exists()
    assert weights.fetch_file("generation_config.json") == snapshot / "generation_config.json"
    with pytest.raises(FileNotFoundError):
        weights.fetch_file("adapter.deu.safetensors")


def test_offline_fetch_file_reports_the_failed_download(add_snapshot):
    snapshot = add_snapshot(OLD_COMMIT, "config.json")
    assert locate_example().fetch_file("config.json") == snapshot / "config.json"
    with pytest.raises(BackendError, match=r"adapter\.deu\.bin of example/model is not downloaded"):
        locate_example().fetch_file("adapter.deu.bin")
