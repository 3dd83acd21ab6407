"""A PEFT adapter gives the text that peft gives, or an error."""

import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoint_helpers import (
    SAMPLES,
    decode_ctc,
    load_ctc_model,
    save_adapter,
    save_model,
    save_processor,
    update_json,
)
from safetensors.torch import load_file, save_file

from pytest_asrdiff.backends.hf.loading import load_model
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.speechglue.upstreams import Encoders
from pytest_asrdiff.types import ArrayAudio

WHISPER = "openai/whisper-tiny"
CACHED_RUN_SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.runtime.session import Session

root = Path.cwd()
settings = load_settings({"cache": "cache"}, working_directory=root, root_directory=root)
print(Session(settings).load_asr("hf:adapter").transcribe(np.load("samples.npy")))
assert not {"torch", "transformers", "peft"} & sys.modules.keys()
"""


@pytest.fixture
def base(tmp_path):
    return save_processor(save_model(tmp_path / "base"))


@pytest.fixture
def adapted(base, tmp_path):
    return save_adapter(tmp_path / "adapter", load_ctc_model(base))


@pytest.fixture
def transcribe(load_backend):
    def transcribe_samples(target="adapter", **options):
        return load_backend("asr", f"hf:{target}", **options).transcribe(SAMPLES)

    return transcribe_samples


@pytest.mark.models
def test_trained_whisper_lora_gives_the_same_text_in_every_layout(
    make_session, model_cache, tmp_path
):
    session = make_session(cache=str(model_cache))
    samples = session.load_tts("piper")("Where did I park the car?").audio.samples()
    base_asr = session.load_asr("whisper-tiny")
    base_text = base_asr.transcribe(samples)
    base_directory = base_asr._backend._weights.fetch()
    processor = transformers.AutoProcessor.from_pretrained(base_directory)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(base_directory)
    model.name_or_path = WHISPER
    features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    processor.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    labels = processor.tokenizer(" WHERE DID I PARK THE VAN", return_tensors="pt").input_ids[:, 1:]

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=r".*decoder.*\.(fc1|fc2|self_attn\.v_proj)")
    adapted = peft.get_peft_model(model, config)
    encoder_outputs = model.get_encoder()(features)
    optimizer = torch.optim.Adam(adapted.parameters(), lr=5e-3)
    for _ in range(10):
        adapted(encoder_outputs=encoder_outputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tokens = adapted.eval().generate(features, language="en", task="transcribe")
    expected = processor.decode(tokens[0], skip_special_tokens=True).strip()
    assert expected and expected != base_text

    adapted.save_pretrained(tmp_path / "alone")
    shutil.copytree(base_directory, tmp_path / "beside")
    adapted.save_pretrained(tmp_path / "beside")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    processor.save_pretrained(tmp_path / "merged")
    for layout in ("alone", "beside", "merged"):
        assert session.load_asr(f"hf:{layout}").transcribe(samples) == expected, layout
        shutil.rmtree(tmp_path / layout)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]),
        peft.LoraConfig(target_modules=["v_proj", "out_proj"], use_dora=True),
        peft.IA3Config(target_modules=["output_dense", "lm_head"], feedforward_modules=["lm_head"]),
        peft.AdaLoraConfig(target_modules=["v_proj"], total_step=1),
    ],
    ids=["modules_to_save", "DoRA", "IA3", "AdaLoRA"],
)
def test_float32_adapter_is_merged(load_backend, base, tmp_path, config):
    expected = decode_ctc(save_adapter(tmp_path / "adapter", load_ctc_model(base), config), base)
    assert expected != decode_ctc(load_ctc_model(base), base)
    asr = load_backend("asr", "hf:adapter")
    assert asr.transcribe(SAMPLES) == expected
    modules = asr._backend._decoder._model.modules()
    assert not [module for module in modules if type(module).__module__.startswith("peft")]


def load_adapted_model(session, auto_class, dtype):
    asr = session.load_asr("hf:adapter")
    assert asr.description.identity["peft"] == peft.__version__
    return load_model(auto_class, asr._backend._fetch_paths(), dtype, "in full")


def test_half_precision_logits_equal_those_of_peft(
    make_session, transcribe, base, adapted, tmp_path
):
    reference = load_ctc_model(base, dtype="bfloat16")
    reference = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter")
    inputs = torch.from_numpy(SAMPLES)[None].bfloat16()
    model = load_adapted_model(make_session(), transformers.AutoModelForCTC, "bfloat16")
    assert transcribe(dtype="bfloat16") == decode_ctc(reference, base)
    assert torch.equal(model(inputs).logits, reference(inputs).logits)
    assert not torch.equal(model(inputs).logits, reference.merge_and_unload()(inputs).logits)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_adapter_of_a_tied_head_leaves_the_embeddings_unchanged(make_session, tmp_path):
    config = transformers.MoonshineConfig(
        vocab_size=50, hidden_size=64, encoder_num_hidden_layers=1, decoder_num_hidden_layers=1
    )
    transformers.MoonshineForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    auto_class = transformers.AutoModelForSpeechSeq2Seq
    model = auto_class.from_pretrained(tmp_path / "base")
    assert model.proj_out.weight is model.get_input_embeddings().weight
    adapted = save_adapter(
        tmp_path / "adapter", model, peft.LoraConfig(target_modules=["proj_out"])
    )
    inputs = {"input_values": torch.ones(1, 4000), "decoder_input_ids": torch.tensor([[1, 7, 9]])}
    loaded = load_adapted_model(make_session(), auto_class, "auto")
    assert torch.allclose(loaded(**inputs).logits, adapted(**inputs).logits, atol=1e-4)


def test_adapter_supplies_the_head_that_its_base_lacks(transcribe, tmp_path):
    base = save_model(tmp_path / "base", model_class=transformers.Wav2Vec2Model, vocab_size=40)
    model = load_ctc_model(base, vocab_size=29)
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])
    adapted = save_adapter(tmp_path / "adapter", model, config)
    model.config.save_pretrained(save_processor(tmp_path / "adapter"))
    assert transcribe() == decode_ctc(adapted, tmp_path / "adapter")


def test_pickled_adapter_beside_sharded_weights(transcribe, base, adapted, tmp_path):
    directory = save_processor(tmp_path / "sharded")
    load_ctc_model(base).save_pretrained(directory, max_shard_size="10KB")
    adapted.save_pretrained(directory, safe_serialization=False)
    update_json(directory / "adapter_config.json", base_model_name_or_path="./absent")
    assert transcribe("sharded") == decode_ctc(adapted, base)


def test_missing_base_weight_is_an_error_beside_an_adapter(transcribe, tmp_path):
    base = save_processor(save_model(tmp_path / "base", model_class=transformers.Wav2Vec2Model))
    save_adapter(base, load_ctc_model(base))
    with pytest.raises(BackendError, match=r"lm_head\.bias, which would be random"):
        transcribe("base")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"target_modules": ["absent"]}, "does not match.*absent"),
        ({"target_modules": ["q_proj"]}, "does not match.*unexpected adapter keys.*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "missing adapter keys.*k_proj"),
        ({"modules_to_save": ["lm_head"]}, "does not match.*lm_head"),
        ({"r": 3}, "does not match.*size mismatch"),
        ({"use_future_variant": True}, "sets use_future_variant.*upgrade peft"),
        ({"peft_type": "PREFIX_TUNING"}, "peft_type = 'PREFIX_TUNING'"),
        ({"base_model_name_or_path": None}, "has no base model"),
        ({"base_model_name_or_path": "./absent"}, r"= '\./absent'.*is not a directory"),
        ({"base_model_name_or_path": "adapter"}, "has an adapter too"),
    ],
)
def test_adapter_that_does_not_load_in_full_is_an_error(
    transcribe, adapted, tmp_path, values, message
):
    update_json(tmp_path / "adapter" / "adapter_config.json", **values)
    with pytest.raises(BackendError, match=message):
        transcribe()


def test_adapter_with_nan_is_an_error(transcribe, adapted, tmp_path):
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({key: value * torch.nan for key, value in load_file(file).items()}, file)
    with pytest.raises(BackendError, match="NaN"):
        transcribe()


def test_adapter_of_an_mms_head_is_an_error(transcribe, tmp_path):
    base = save_model(tmp_path / "base", adapter_attn_dim=4, do_stable_layer_norm=True)
    config = peft.LoraConfig(target_modules=["lm_head"])
    save_adapter(tmp_path / "adapter", load_ctc_model(save_processor(base)), config)
    with pytest.raises(BackendError, match="MMS"):
        transcribe()


def test_missing_peft_is_an_error_with_a_warm_cache(transcribe, adapted, monkeypatch):
    assert transcribe()
    get_version = metadata.version

    def hide_peft(name):
        if name == "peft":
            raise metadata.PackageNotFoundError(name)
        return get_version(name)

    monkeypatch.setattr(metadata, "version", hide_peft)
    with pytest.raises(BackendError, match=r"pip install 'pytest-asrdiff\[peft\]'"):
        transcribe()
    assert transcribe("base")


def test_adapter_in_a_subdirectory_must_be_named(transcribe, base):
    adapted = save_adapter(base / "lora", load_ctc_model(base))
    update_json(base / "lora" / "adapter_config.json", base_model_name_or_path="..")
    with pytest.raises(BackendError, match=r"lora/adapter_config\.json.*Give the directory"):
        transcribe("base")
    assert transcribe("base/lora") == decode_ctc(adapted, base)


def test_encoder_applies_the_adapter(make_session, base, adapted):
    encoders = make_session().get_component(Encoders)
    frames = {
        name: encoders.get_speech_encoder(encoders.get_asr(name)).encode_frames(ArrayAudio(SAMPLES))
        for name in ("base", "adapter")
    }
    inputs = transformers.Wav2Vec2FeatureExtractor()(SAMPLES, return_tensors="pt")
    expected = adapted(**inputs, output_hidden_states=True).hidden_states[-1][0].detach().numpy()
    assert np.allclose(frames["adapter"][-1], expected, atol=1e-3)
    assert not np.allclose(frames["base"][-1], expected, atol=1e-1)


def test_cached_run_imports_no_model_library(make_session, adapted, tmp_path):
    expected = make_session().load_asr("hf:adapter").transcribe(SAMPLES)
    np.save(tmp_path / "samples.npy", SAMPLES)
    command = [sys.executable, "-c", CACHED_RUN_SCRIPT]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == expected
