"""A checkpoint that can't be run as it ships is an error, whatever the cache holds."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backend_helpers import save_ctc_model
from safetensors.torch import load_file, save_file

from pytest_asrdiff.errors import BackendError

pytestmark = pytest.mark.models

SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32)
COMPONENT_FILES = [
    "adapter_model.safetensors",
    "lora/adapter_model.safetensors",
    "language_model/5gram.bin",
    "lm.arpa",
]


@pytest.fixture
def transcribe(make_session):
    return lambda spec="hf:./model": make_session().load_asr(spec).transcribe(SAMPLES)


def add_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{}")


@pytest.mark.parametrize("name", COMPONENT_FILES)
def test_unloaded_component_is_rejected_with_a_warm_cache(transcribe, tmp_path, name):
    directory = save_ctc_model(tmp_path / "model")
    assert transcribe()
    add_file(directory / name)
    with pytest.raises(BackendError, match=name):
        transcribe()


def test_adapter_of_an_intermediate_checkpoint_is_ignored(transcribe, tmp_path):
    add_file(save_ctc_model(tmp_path / "model") / "checkpoint-500" / "adapter_config.json")
    assert transcribe()


@pytest.mark.parametrize("kind", ["hf", "faster-whisper"])
def test_adapter_without_base_weights_is_rejected(transcribe, tmp_path, kind):
    add_file(tmp_path / "model" / "adapter_config.json")
    with pytest.raises(BackendError, match=r"adapter_config\.json"):
        transcribe(f"{kind}:./model")


def test_unmerged_lora_weights_are_rejected(transcribe, tmp_path):
    file = save_ctc_model(tmp_path / "model") / "model.safetensors"
    save_file({**load_file(file), "lm_head.lora_A": torch.ones(2, 32)}, file, {"format": "pt"})
    with pytest.raises(BackendError, match="lora_A"):
        transcribe()


@pytest.mark.parametrize("name", COMPONENT_FILES)
def test_hub_component_is_rejected_before_the_download(transcribe, monkeypatch, name):
    files = [SimpleNamespace(rfilename=file) for file in ("config.json", name)]
    info = SimpleNamespace(sha="0" * 40, siblings=files)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: info)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", pytest.fail)
    with pytest.raises(BackendError, match=name):
        transcribe("hf:example/model")


@pytest.mark.parametrize("name", ["adapter_config.json", "alphabet.json"])
def test_downloaded_component_is_rejected_offline(transcribe, monkeypatch, tmp_path, name):
    repository = tmp_path / "hub" / "models--example--model"
    add_file(save_ctc_model(repository / "snapshots" / ("0" * 40)) / name)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(BackendError, match=name):
        transcribe("hf:example/model")
