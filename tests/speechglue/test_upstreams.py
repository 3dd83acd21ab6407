import fakes
import numpy as np
import pytest
import transformers

import pytest_asrdiff as ad
from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.runtime.context import session_providers
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.speechglue.upstreams import Encoders

pytestmark = pytest.mark.models

TINY_SAMPLE = {"train": 6, "test": 4}


@pytest.fixture(scope="module")
def shared_session(model_cache):
    return Session(
        load_settings(
            {"cache": str(model_cache)}, working_directory=model_cache, root_directory=model_cache
        )
    )


@pytest.fixture
def session(shared_session):
    session_providers.append(lambda: shared_session)
    yield shared_session
    session_providers.pop()


def test_transcript_probe_detects_asr_that_loses_sentiment(session):
    tts = ad.load_tts(fakes.voice)
    baseline = ad.measure_probe("sentiment", ad.load_asr(fakes.perfect), tts)
    assert (baseline.upstream.kind, baseline.above_chance) == ("transcript", True)
    assert (baseline.speech_wer, len(baseline.by_layer)) == (0, 7)

    truncating_asr = ad.load_asr(lambda x: " ".join([*fakes.perfect(x).split()[:-2], "thing"]))
    candidate = ad.measure_probe("sentiment", truncating_asr, tts)
    with pytest.raises(ad.CheckFailed) as failure:
        ad.assert_no_probe_regression(candidate, baseline=baseline)
    assert failure.value.result.reason == "worse_overall"

    empty = ad.measure_probe("sentiment", ad.load_asr(fakes.empty), tts)
    assert (empty.verdict, empty.reason) == ("inconclusive", "unrecognized_speech")
    assert (empty.above_chance, empty.speech_wer) == (False, 1)


@pytest.mark.parametrize(
    ("upstream", "layer_count"),
    [("encoder:wav2vec", 13), ("encoder:whisper-tiny", 5), ("random:wav2vec", 13), ("fbank", 1)],
)
def test_speech_upstream_scores_every_layer(session, upstream, layer_count):
    probe = ad.measure_probe("sentiment", upstream=upstream, **TINY_SAMPLE)
    assert len(probe.by_layer) == layer_count
    assert probe.speech_wer < 0.3
    assert not probe.above_chance


def test_whisper_padding_frames_are_excluded(session):
    encoders = session.get_component(Encoders)
    encoder = encoders.get_speech_encoder(encoders.get_asr("whisper-tiny"))
    audio = ad.load_tts()("Open the door.").audio
    assert encoder.encode_frames(audio).shape[1] == pytest.approx(50 * audio.seconds, abs=1)


def test_untrained_encoder_is_uncorrelated_with_trained_one(session):
    encoders = session.get_component(Encoders)
    asr, audio = encoders.get_asr("wav2vec"), ad.load_tts()("Open the door.").audio
    trained = encoders.get_speech_encoder(asr).encode_pooled([audio])
    untrained = encoders.get_speech_encoder(asr, untrained=True).encode_pooled([audio])
    assert abs(np.corrcoef(trained[0, -1], untrained[0, -1])[0, 1]) < 0.3


def test_full_protocol_runs_on_encoder_without_asr_head(session, tmp_path):
    config = transformers.HubertConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, conv_dim=(16,) * 7
    )
    transformers.HubertModel(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    (tmp_path / "pairs.csv").write_text(
        "text,text2,label\n"
        + "".join(f"Box {n} is open.,Is it?,{n / 3 + 0.1}\n" for n in range(12))
    )
    asr, task = ad.load_asr(f"hf:{tmp_path}"), f"pairs={tmp_path / 'pairs.csv'}"
    probe = ad.measure_probe(task, asr, protocol="full", steps=2, **TINY_SAMPLE)
    assert (probe.upstream.kind, probe.figures.speech.asr) == ("encoder", "wav2vec")
    assert list(probe.metrics) == ["pearson", "spearman"]
    assert sum(probe.figures.layer_weights) == pytest.approx(1)
    assert len(set(probe.figures.layer_weights)) == 3


def test_every_real_glue_task_runs(project, shared, model_cache):
    flags = ["--speechglue=all", f"--speechglue-data={shared / 'glue'}", "--asr-limit=6"]
    flags += ["--speechglue-upstream=text", f"--asr-cache={model_cache}"]
    result, report = project.run_with_report(*flags, subprocess=True)
    result.assert_outcomes(passed=9)
    assert len(report["probes"]) == 12
    assert any("matched set alone" in note for note in report["notes"])
