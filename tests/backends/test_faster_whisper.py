import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import numpy as np
import pytest
from backend_helpers import format_table

import pytest_asrdiff as ad
from pytest_asrdiff.errors import AsrdiffError, BackendError, SettingError

pytestmark = pytest.mark.skipif(not find_spec("faster_whisper"), reason="needs faster-whisper")

TEXTS = ["Turn off the kitchen lights.", "Where did I park the car?"]


def convert_model(directory, modify_model=lambda model: None):
    from ctranslate2.converters import TransformersConverter

    class Converter(TransformersConverter):
        def load_model(self, *args, **options):
            model = super().load_model(*args, **options)
            modify_model(model)
            return model

    files = ["tokenizer.json", "preprocessor_config.json"]
    Converter("openai/whisper-tiny", copy_files=files).convert(str(directory), force=True)
    return f"faster-whisper:{directory}"


@pytest.fixture(scope="module")
def tiny_spec(tmp_path_factory):
    return convert_model(tmp_path_factory.mktemp("tiny"))


@pytest.mark.models
def test_is_deterministic_and_cached_run_imports_no_library(
    tiny_spec, real_models, make_session, tmp_path
):
    utterances = real_models.tts.speak_all(TEXTS)
    paths = [str(utterance.audio.path) for utterance in utterances]
    hypotheses = make_session().load_asr(tiny_spec).transcribe_all(paths)
    assert [ad.score(*pair).errors for pair in zip(TEXTS, hypotheses, strict=True)] == [0, 0]
    assert (
        make_session(cache="off").load_asr(tiny_spec).transcribe_all(utterances[::-1])
        == hypotheses[::-1]
    )
    # A keyword at its default has the same cache key, and is validated without an import.
    table = format_table("asr", tiny_spec, transcribe={"temperature": 0})
    (tmp_path / "pyproject.toml").write_text(f'[tool.asrdiff]\ncache = "cache"\n{table}')
    code = (
        f"import sys, pytest_asrdiff as ad; print(ad.load_asr('it')({paths[0]!r}));"
        "assert 'ctranslate2' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == (
        f"{hypotheses[0]}\n"
    )


@pytest.mark.models
def test_durations_from_10_ms_to_over_30_s(tiny_spec, real_models, make_session):
    session = make_session(limit="15")
    texts = list(session.corpus)
    samples = np.concatenate(
        [utterance.audio.samples() for utterance in real_models.tts.speak_all(texts)]
    )
    assert len(samples) > 35 * 16000
    asr = session.load_asr(tiny_spec)
    score = ad.score(" ".join(texts), asr(samples))
    assert score.errors < 0.15 * score.words
    assert len(asr(samples[8000:8160]).split()) < 5


@pytest.mark.models
@pytest.mark.parametrize("is_faulty", [False, True], ids=["intact", "faulty"])
def test_long_form_transcripts_equal_the_library(
    tiny_spec, utterances, make_session, tmp_path, is_faulty
):
    from faster_whisper import WhisperModel

    def favour_end_of_text(model):
        """Windows then end early, and the rest of their speech is skipped."""
        model.proj_out.weight.data[50257] *= 1.2

    spec = convert_model(tmp_path / "model", favour_end_of_text) if is_faulty else tiny_spec
    directory = spec.partition(":")[2]
    samples = np.concatenate([utterance.audio.samples() for utterance in utterances])
    assert len(samples) > 40 * 16000
    segments, _ = WhisperModel(directory, device="cpu", compute_type="float32").transcribe(
        samples, language="en", beam_size=1, temperature=0, condition_on_previous_text=False
    )
    expected = "".join(segment.text for segment in segments).strip()
    assert make_session().load_asr(spec).transcribe(samples) == expected


@pytest.mark.models
def test_options_change_the_identity(tiny_spec, load_backend):
    options = [{}, {"beams": 2}, {"dtype": "int8"}, {"language": "de"}, {"prompt": "Acme"}]
    options += [{"transcribe": {"hotwords": "Acme"}}, {"transcribe": {"temperature": [0, 0.2]}}]
    options += [
        {"transcribe": {"vad_filter": True, "vad_parameters": {"threshold": threshold}}}
        for threshold in (0.4, 0.5)
    ]
    identities = {
        str(load_backend("asr", tiny_spec, **values).description.identity) for values in options
    }
    assert len(identities) == len(options)


@pytest.mark.models
def test_keywords_give_the_transcripts_of_the_library(tiny_spec, real_models, load_backend):
    from faster_whisper import WhisperModel

    model = WhisperModel(tiny_spec.partition(":")[2], device="cpu", compute_type="float32")
    samples = real_models.tts(TEXTS[0]).audio.samples()
    defaults = {"language": "en", "beam_size": 1, "temperature": 0}
    # The transcript imitates the prompt's style.
    prompt = "open the door and then switch on the radio"
    cases = [
        ({}, {}),
        ({"prompt": prompt}, {"initial_prompt": prompt}),
        ({"transcribe": {"hotwords": prompt}}, {"hotwords": prompt}),
        (
            {"transcribe": {"max-new-tokens": 3, "beam_size": 2, "no-speech-threshold": False}},
            {"max_new_tokens": 3, "beam_size": 2, "no_speech_threshold": None},
        ),
        (
            {"transcribe": {"vad-filter": True, "vad-parameters": {"threshold": 1.1}}},
            {"vad_filter": True, "vad_parameters": {"threshold": 1.1}},
        ),
    ]
    hypotheses = []
    for options, keywords in cases:
        hypothesis = load_backend("asr", tiny_spec, **options)(samples)
        segments, _ = model.transcribe(samples, **defaults | keywords)
        assert hypothesis == "".join(segment.text for segment in segments).strip()
        hypotheses.append(hypothesis)
    assert hypotheses[0] not in hypotheses[1:]


# No result meets the threshold, so every window falls back to sampling.
FALLBACK = {
    "temperature": [1.4, 1.5],
    "log-prob-threshold": 0,
    "no-speech-threshold": False,
    "best-of": 1,
    "max-new-tokens": 6,
    "without-timestamps": True,
    "suppress-tokens": [1],
}


@pytest.mark.models
def test_sampling_is_independent_of_order_and_worker(tiny_spec, real_models, load_backend):
    utterances = real_models.tts.speak_all(TEXTS)
    asr = load_backend("asr", tiny_spec, transcribe=FALLBACK)
    hypotheses = asr.transcribe_all(utterances)
    assert all(ad.score(*pair).errors for pair in zip(TEXTS, hypotheses, strict=True))
    assert asr.transcribe_uncached(utterances[0]) == hypotheses[0]
    assert asr.spec.options["transcribe"] == FALLBACK
    assert asr.description.identity
    remote = load_backend("asr", tiny_spec, {"cache": "off", "workers": "1"}, transcribe=FALLBACK)
    try:
        assert remote.transcribe_all(utterances[::-1]) == hypotheses[::-1]
    finally:
        remote.session.close()


@pytest.mark.models
@pytest.mark.parametrize(("device", "version"), [("cuda", "4.9.6"), ("cpu", "4.9.1")])
def test_unseeded_sampling_is_not_cached(tiny_spec, load_backend, monkeypatch, device, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    assert load_backend("asr", tiny_spec, device=device).description.identity
    description = load_backend("asr", tiny_spec, device=device, transcribe=FALLBACK).description
    assert (description.identity, description.external) == (None, True)
    assert "unseeded sampling" in description.title


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"hot-words": "a"}, "no keyword 'hot_words'. Did you mean 'hotwords'"),
        ({}, {"vad_filter": True, "vad_parameters": {"treshold": 1}}, "mean 'threshold'"),
        ({}, {"vad_filter": "false"}, "is 'false'. Give a value of type bool"),
        ({}, {"hotwords": ["a", "b"]}, r"type Optional\[str\]"),
        ({}, {"temperature": []}, "a list of them"),
        ({}, {"temperature": [0, -1]}, "0 or more"),
        ({}, {"beam-size": 2, "beam_size": 3}, "two spellings"),
        ({"beams": 1}, {"beam-size": 5}, "conflicts with the option `beams`"),
        ({"prompt": "a"}, {"initial_prompt": "b"}, "conflicts with the option `prompt`"),
        ({"language": "de"}, {"multilingual": True}, "ignores `language`"),
        ({}, {"hotwords": "a", "prefix": "b"}, "ignores `hotwords`"),
        ({}, {"vad_filter": True, "clip_timestamps": [0, 5]}, "ignores `vad_filter`"),
        ({}, {"vad_parameters": {"threshold": 0.4}}, "without `transcribe.vad_filter`"),
        ({}, {"compression_ratio_threshold": 2}, "without `transcribe.temperature`"),
        ({}, {"audio": "a.wav"}, "each utterance supplies"),
    ],
)
def test_invalid_keyword_is_rejected_before_loading(load_backend, options, keywords, message):
    with pytest.raises(SettingError, match=message):
        load_backend("asr", "faster-whisper:./missing", transcribe=keywords, **options)


@pytest.mark.models
def test_unsupported_language_is_rejected(tiny_spec, real_models, load_backend, monkeypatch):
    utterance = real_models.tts(TEXTS[0])
    with pytest.raises(BackendError, match="no language 'yue'"):
        load_backend("asr", tiny_spec, language="yue")(utterance)
    monkeypatch.setattr("faster_whisper.WhisperModel.supported_languages", ["en"])
    with pytest.raises(BackendError, match=r"English-only.*'de'"):
        load_backend("asr", tiny_spec, language="de")(utterance)


@pytest.mark.models
def test_nan_is_an_error(real_models, load_backend, tmp_path):
    def inject_nan(model):
        model.model.encoder.layer_norm.weight.data[0] = float("nan")

    with pytest.raises(BackendError, match="output NaN"):
        load_backend("asr", convert_model(tmp_path / "corrupt", inject_nan))(
            real_models.tts(TEXTS[0])
        )


def test_short_name_resolves_to_its_hub_id(load_backend, monkeypatch):
    def raise_repository(repository, *_):
        raise BackendError(f"requested {repository}")

    monkeypatch.setattr("pytest_asrdiff.backends.weights.HubWeights", raise_repository)
    with pytest.raises(BackendError, match=r"requested Systran/faster-whisper-tiny\.en$"):
        load_backend("asr", "faster-whisper:tiny.en")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("tinny", {}, "one of tiny.en, tiny"),
        ("unconverted", {}, "ct2-transformers-converter"),
        ("tiny", {"device": "mps"}, "cpu or cuda"),
    ],
)
def test_invalid_target_or_device_is_rejected(load_backend, tmp_path, target, options, message):
    (tmp_path / "unconverted").mkdir()
    (tmp_path / "unconverted" / "config.json").write_text("{}")
    with pytest.raises(AsrdiffError, match=message):
        load_backend("asr", f"faster-whisper:{target}", **options)


@pytest.mark.parametrize(("role", "spec"), [("asr", "faster-whisper:tiny"), ("tts", "gtts")])
def test_missing_extra_names_the_install_command(load_backend, monkeypatch, role, spec):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    with pytest.raises(BackendError, match=rf"install 'pytest-asrdiff\[{spec.split(':')[0]}\]'"):
        load_backend(role, spec)
