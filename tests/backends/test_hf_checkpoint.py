"""A checkpoint's sources: the `processor` option, the hub, the identity, and workers."""

import hashlib
import shutil
import string
from dataclasses import replace

import pytest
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
from distributed import LocalCluster
from mock_hub import run_mock_hub

from pytest_asrdiff.checks.baseline import get_provenance
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.errors import BackendError, SettingError
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.speechglue.upstreams import Encoders

UPPERCASE_TOKENS = ("<pad>", "<unk>", "|", *string.ascii_uppercase)


@pytest.fixture
def checkpoint(tmp_path):
    save_processor(tmp_path / "processor")
    return save_model(tmp_path / "checkpoint-5")


@pytest.fixture
def load_checkpoint(load_backend, checkpoint):
    return lambda **options: load_backend("asr", "hf:checkpoint-5", **options)


@pytest.fixture
def load_adapter(load_backend, checkpoint, tmp_path):
    """Load an ASR with three sources: an adapter, its base and a processor."""
    save_adapter(tmp_path / "adapter", load_ctc_model(checkpoint))
    return lambda **flags: load_backend("asr", "hf:adapter", flags, processor="processor")


@pytest.fixture
def hub(tmp_path):
    with run_mock_hub(tmp_path / "hub-cache") as hub:
        yield hub


def write_file(path, text="{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_checkpoint_takes_its_processor_from_the_option(load_checkpoint, checkpoint, tmp_path):
    with pytest.raises(BackendError, match="Set the `processor` option"):
        load_checkpoint().transcribe(SAMPLES)
    expected = decode_ctc(load_ctc_model(checkpoint), tmp_path / "processor")
    assert load_checkpoint(processor="processor").transcribe(SAMPLES) == expected


def test_processor_is_relative_to_the_config(checkpoint, tmp_path):
    write_file(tmp_path / "pyproject.toml", '[tool.asrdiff.asr.it]\nprocessor = "./processor"')
    flags = {"asr": ["it=hf:."], "cache": "off"}
    settings = load_settings(flags, working_directory=checkpoint, root_directory=tmp_path)
    assert Session(settings).asrs["it"].transcribe(SAMPLES)


def test_own_feature_extractor_takes_precedence(load_checkpoint, checkpoint, tmp_path):
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(checkpoint)
    asr = load_checkpoint(processor="processor")
    assert len(asr.transcribe(SAMPLES)) < 30  # 49 frames at 16 kHz, and 24 at 8 kHz.
    assert len(decode_ctc(load_ctc_model(checkpoint), tmp_path / "processor")) > 30


def test_own_tokenizer_takes_precedence_over_the_base(load_backend, checkpoint, tmp_path):
    adapted = save_adapter(tmp_path / "adapter", load_ctc_model(save_processor(checkpoint)))
    save_processor(tmp_path / "adapter", UPPERCASE_TOKENS)
    text = load_backend("asr", "hf:adapter").transcribe(SAMPLES)
    assert text == decode_ctc(adapted, tmp_path / "adapter") != decode_ctc(adapted, checkpoint)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (UPPERCASE_TOKENS[:20], "has 22 tokens, but the model's vocab_size is 29"),
        ((*UPPERCASE_TOKENS, "Ä"), "has 32 tokens, but the model's vocab_size is 29"),
        (UPPERCASE_TOKENS[::-1], "has the CTC blank at id 28, not 0"),
    ],
)
def test_tokenizer_of_another_model_is_an_error(load_checkpoint, tmp_path, tokens, message):
    save_processor(tmp_path / "other", tokens)
    with pytest.raises(BackendError, match=message):
        load_checkpoint(processor="other").transcribe(SAMPLES)


def test_unused_or_missing_processor_is_an_error(load_checkpoint, checkpoint):
    with pytest.raises(BackendError, match=r"processor = '\./absent'.*not a directory"):
        load_checkpoint(processor="./absent").transcribe(SAMPLES)
    save_processor(checkpoint)
    with pytest.raises(BackendError, match="would be ignored"):
        load_checkpoint(processor="processor").transcribe(SAMPLES)


@pytest.mark.models
def test_whisper_checkpoint_without_a_generation_config(
    load_backend, make_session, model_cache, tmp_path
):
    session = make_session(cache=str(model_cache))
    utterance, whisper = (
        session.load_tts("piper")("Where did I park the car?"),
        session.load_asr("whisper-tiny"),
    )
    expected = whisper.transcribe(utterance)
    (directory := tmp_path / "checkpoint-5").mkdir()
    (directory / "model.safetensors").symlink_to(
        whisper._backend._weights.fetch_file("model.safetensors")
    )
    shutil.copyfile(whisper._backend._weights.fetch_file("config.json"), directory / "config.json")

    def transcribe():
        return load_backend("asr", "hf:checkpoint-5", processor="openai/whisper-tiny").transcribe(
            utterance
        )

    assert transcribe() == expected
    update_json(directory / "config.json", max_length=3)
    assert expected.startswith(truncated := transcribe()) and truncated != expected
    update_json(directory / "config.json", vocab_size=51866)  # As in large-v3.
    with pytest.raises(BackendError, match="51865 tokens, but the model's vocab_size is 51866"):
        transcribe()


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-5/config.json",
        "processor/processor_config.json",
        "processor/tokenizer_config.json",
    ],
)
def test_declared_ngram_decoder_is_an_error(load_checkpoint, tmp_path, name):
    update_json(tmp_path / name, processor_class="Wav2Vec2ProcessorWithLM")
    with pytest.raises(BackendError, match="Wav2Vec2ProcessorWithLM, whose n-gram"):
        load_checkpoint(processor="processor").transcribe(SAMPLES)


def test_ngram_files_of_the_processor_are_an_error(load_checkpoint, tmp_path):
    write_file(tmp_path / "processor" / "language_model" / "5gram.bin")
    with pytest.raises(BackendError, match=r"n-gram.*5gram\.bin"):
        load_checkpoint(processor="processor").transcribe(SAMPLES)


def test_identity_of_one_directory_is_stable(load_checkpoint, checkpoint):
    """Stored baselines have fingerprints that were computed from this value."""
    digest = hashlib.sha256()
    for path in sorted(checkpoint.iterdir()):
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    for name in ("optimizer.pt", "checkpoint-9/config.json", "global_step5/0.pt", ".git/HEAD"):
        write_file(checkpoint / name)
    assert load_checkpoint().description.identity["weights"] == f"sha256:{digest.hexdigest()}"


@pytest.mark.parametrize(
    "name",
    [
        *("adapter/adapter_model.safetensors", "adapter/adapter_config.json"),
        *("checkpoint-5/model.safetensors", "processor/vocab.json"),
        "processor/additional_chat_templates/asr.jinja",
    ],
)
def test_changed_file_changes_the_fingerprint(load_adapter, tmp_path, name):
    write_file(tmp_path / "processor" / "additional_chat_templates" / "asr.jinja")
    asr = load_adapter()
    fingerprint = get_provenance(asr).fingerprint
    assert get_provenance(load_adapter()).fingerprint == fingerprint
    asr.load()
    with (tmp_path / name).open("ab") as file:
        file.write(b" ")
    assert get_provenance(load_adapter()).fingerprint != fingerprint
    with pytest.raises(BackendError, match="changed while in use"):
        asr.transcribe(SAMPLES)


def test_hub_adapter_uses_the_revision_of_its_base(
    load_backend, hub, checkpoint, tmp_path, monkeypatch
):
    base_commit = hub.publish("team/base", save_processor(checkpoint), "v1")
    hub.publish("team/base", save_processor(save_model(tmp_path / "later", seed=1)))
    adapted = save_adapter(tmp_path / "adapter", load_ctc_model(checkpoint))
    config_file = tmp_path / "adapter" / "adapter_config.json"
    update_json(config_file, base_model_name_or_path="team/base", revision="v1")
    commit = hub.publish("team/adapter", tmp_path / "adapter")
    for is_offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        asr = load_backend("asr", "hf:team/adapter", {"cache": "off"})
        assert (
            asr.description.identity["weights"]
            == f"team/adapter@{commit}, base team/base@{base_commit}"
        )
        assert asr.transcribe(SAMPLES) == decode_ctc(adapted, checkpoint)


def test_hub_adapter_beside_weights_is_applied(load_backend, hub, checkpoint):
    adapted = save_adapter(checkpoint, load_ctc_model(save_processor(checkpoint)))
    update_json(checkpoint / "adapter_config.json", base_model_name_or_path="team/absent")
    hub.publish("team/model", checkpoint)
    assert load_backend("asr", "hf:team/model").transcribe(SAMPLES) == decode_ctc(
        adapted, checkpoint
    )


def test_hub_processor_downloads_all_its_files_and_no_weights(load_checkpoint, hub, tmp_path):
    directory = tmp_path / "processor"
    for name in (
        "additional_chat_templates/asr.jinja",
        "tekken.json",
        "qwen.tiktoken",
        "decoder_tokenizer/vocab.json",
    ):
        write_file(directory / name, name)
    names = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    for name in ("model.safetensors", "adapter.deu.bin", "vocabs/deu.txt", "onnx/config.json"):
        write_file(directory / name)
    hub.publish("team/processor", directory)
    asr = load_checkpoint(processor="team/processor")
    assert asr.description.download_bytes == sum(
        (directory / name).stat().st_size for name in names
    )
    staged_directory = asr._backend._fetch_paths().processor
    assert set(hub.downloads) == {f"team/processor/{name.as_posix()}" for name in names}
    assert all((staged_directory / name).is_file() for name in names)


@pytest.mark.parametrize("status", [401, 403])
def test_gated_model_gets_the_login_advice(load_backend, hub, checkpoint, status):
    hub.publish("team/gated", save_processor(checkpoint))
    described_asr = load_backend("asr", "hf:team/gated")
    assert described_asr.description.download_bytes
    hub.gated_statuses["team/gated"] = status
    message = rf"team/gated is gated \(HTTP {status}\)\. Accept its terms.*`hf auth login`"
    with pytest.raises(BackendError, match=message):
        load_backend("asr", "hf:team/gated")
    with pytest.raises(BackendError, match=message):
        described_asr.transcribe(SAMPLES)


def test_workers_load_every_source(load_adapter, tmp_path):
    write_file(tmp_path / "processor" / "additional_chat_templates" / "asr.jinja")
    expected = load_adapter().transcribe(SAMPLES)
    asr = load_adapter(cache="off", workers="1")
    assert asr.transcribe(SAMPLES) == expected
    asr.session.close()

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, local_directory=str(tmp_path / "worker"), **options) as cluster:
        asr = load_adapter(cache="off", workers=cluster.scheduler_address)
        # The worker finds no source at its original path, as on another machine.
        absent = replace(asr._backend._spec, target="./absent")
        asr._picklable_backend._spec = asr._picklable_backend._processor = absent
        assert asr.transcribe(SAMPLES) == expected
        for name in ("base/model.safetensors", "processor/additional_chat_templates/asr.jinja"):
            assert list((tmp_path / "worker").rglob(name))
        asr.session.close()


def test_encoder_without_an_asr_head_rejects_decoding_options(load_backend, tmp_path):
    save_processor(save_model(tmp_path / "encoder", model_class=transformers.Wav2Vec2Model))

    def create_upstream(**options):
        asr = load_backend("asr", "hf:encoder", **options)
        return asr.session.get_component(Encoders).create_upstream("encoder", asr, None)

    assert create_upstream(dtype="float32").asr is None
    with pytest.raises(SettingError, match="would ignore prompt"):
        create_upstream(prompt="Names:")


def test_nested_table_is_in_the_fingerprint(make_session, checkpoint, tmp_path):
    def compute_provenance(token_id):
        table = f"[tool.asrdiff.asr.it.generate]\nbad_words_ids = [[{token_id}]]"
        write_file(tmp_path / "pyproject.toml", table)
        return get_provenance(make_session().load_asr("it=hf:checkpoint-5"))

    assert compute_provenance(7).options == {"generate": {"bad_words_ids": [[7]]}}
    assert compute_provenance(7).fingerprint != compute_provenance(8).fingerprint
