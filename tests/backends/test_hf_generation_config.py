"""A checkpoint is decoded as transformers decodes it, faults included."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download

import pytest_asrdiff as ad
from pytest_asrdiff.errors import BackendError

pytestmark = pytest.mark.models

GERMAN, TRANSLATE, TRANSCRIBE, NO_TIMESTAMPS = 50261, 50358, 50359, 50363
FORCED_GERMAN = [[1, GERMAN], [2, TRANSCRIBE], [3, NO_TIMESTAMPS]]
# Each long-form window loses its first 6 s.
SKIPPING = {
    "begin_suppress_tokens": [220, 50257, *range(50364, 50664)],
    "max_initial_timestamp_index": 350,
}
# The overrides of generation_config.json (None deletes the file) and of config.json.
GERMAN_CHECKPOINTS = {
    "name": ({"language": "german"}, {}),
    "token": ({"language": "<|de|>", "task": "transcribe"}, {}),
    "forced ids": ({"forced_decoder_ids": FORCED_GERMAN}, {}),
    "legacy forced ids": ({"forced_decoder_ids": None}, {"forced_decoder_ids": FORCED_GERMAN}),
    "no generation config": (None, {"forced_decoder_ids": FORCED_GERMAN}),
}
TRANSLATING_CONFIGS = {
    "task": {"task": "translate"},
    "forced ids": {"forced_decoder_ids": [[1, None], [2, TRANSLATE]]},
}


@pytest.fixture(scope="module")
def stock_directory():
    transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    return Path(hf_hub_download("openai/whisper-tiny", "config.json")).parent


@pytest.fixture
def write_checkpoint(stock_directory, tmp_path):
    def write_files(generation_config, model_config=()):
        directory = tmp_path / "model"
        directory.mkdir()
        overrides = {"generation_config.json": generation_config, "config.json": model_config}
        for file in stock_directory.iterdir():
            if file.name not in overrides:
                (directory / file.name).symlink_to(file)
            elif overrides[file.name] is not None:
                content = json.loads(file.read_text()) | dict(overrides[file.name])
                (directory / file.name).write_text(json.dumps(content))
        return directory

    return write_files


@pytest.fixture
def load_asr(load_backend):
    return lambda spec="hf:./model", flags=(), **options: load_backend(
        "asr", spec, flags, **options
    )


@pytest.fixture(scope="module")
def german(utterances):
    """English speech that is labelled German, which is enough to select the decoder's prompt."""
    return utterances[0].replace(language="de")


def add_noise(utterance):
    """On clean speech, different decoding settings give the same transcript."""
    samples = utterance.audio.samples()
    return samples + np.random.default_rng(0).normal(0, 0.25, len(samples)).astype(np.float32)


def transcribe_with_library(directory, samples, **arguments):
    processor = transformers.WhisperProcessor.from_pretrained(directory)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(directory)
    inputs = processor(samples, sampling_rate=16000, return_tensors="pt")
    tokens = model.generate(**inputs, **arguments)
    return processor.decode(tokens[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("config", "min_wer", "max_wer"), [({}, 0, 0.1), (SKIPPING, 0.15, 1)], ids=["intact", "faulty"]
)
def test_long_form_transcripts_equal_the_library(
    write_checkpoint, load_asr, utterances, config, min_wer, max_wer
):
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", str(write_checkpoint(config)), device="cpu"
    )
    samples = np.concatenate([utterance.audio.samples() for utterance in utterances])
    assert len(samples) > 40 * 16000
    expected = pipeline(
        samples, return_timestamps=True, generate_kwargs={"num_beams": 1, "language": "en"}
    )
    hypothesis = load_asr().transcribe(samples)
    assert hypothesis == expected["text"].strip()
    score = ad.score(" ".join(utterance.text for utterance in utterances), hypothesis)
    assert min_wer <= score.errors / score.words < max_wer


@pytest.mark.parametrize("name", GERMAN_CHECKPOINTS)
def test_checkpoint_language_must_match_the_data(
    write_checkpoint, load_asr, utterances, german, name
):
    directory, asr = write_checkpoint(*GERMAN_CHECKPOINTS[name]), load_asr()
    assert asr.transcribe(german) == transcribe_with_library(directory, german.audio.samples())
    with pytest.raises(BackendError, match=r"'de'.*'en'"):
        asr.transcribe(utterances[0])


def test_utterance_language_takes_precedence_in_a_conflict(write_checkpoint, load_asr, german):
    write_checkpoint({"language": "german"})
    asr = load_asr(flags={"language": "de-AT"})
    assert asr.transcribe(german.audio)
    with pytest.raises(BackendError, match=r"'de'.*'fr'"):
        asr.transcribe(german.replace(language="fr"))


@pytest.mark.parametrize("language", ["en", "de"])
def test_language_option_overrides_the_checkpoint(write_checkpoint, load_asr, utterances, language):
    directory, samples = write_checkpoint({"language": "german"}), utterances[0].audio.samples()
    expected = transcribe_with_library(directory, samples, language=language)
    assert load_asr(language=language).transcribe(samples) == expected


def test_stock_checkpoint_takes_the_data_language(load_asr, stock_directory, utterances):
    """Its config.json forces English, which its generation_config.json overrides."""
    utterance, asr = utterances[0], load_asr(spec="whisper-tiny")
    expected = transcribe_with_library(stock_directory, utterance.audio.samples(), language="de")
    assert asr.transcribe(utterance.replace(language="de")) == expected != asr.transcribe(utterance)


@pytest.mark.parametrize("name", TRANSLATING_CONFIGS)
def test_translate_task_needs_an_option_on_other_languages(
    write_checkpoint, load_asr, german, name
):
    directory = write_checkpoint(TRANSLATING_CONFIGS[name])
    with pytest.raises(BackendError, match=r"'translate'.*'de'"):
        load_asr().transcribe(german)
    translation, transcript = (
        transcribe_with_library(directory, german.audio.samples(), language="de", task=task)
        for task in ("translate", "transcribe")
    )
    assert translation != transcript
    assert load_asr(language="de").transcribe(german) == translation
    assert load_asr(task="transcribe").transcribe(german) == transcript


def test_forced_ids_after_the_task_are_kept(
    write_checkpoint, load_asr, stock_directory, utterances
):
    forced_ids = [[1, None], [2, TRANSCRIBE], [3, NO_TIMESTAMPS], [4, 1044], [5, 291], [6, 13]]
    directory = write_checkpoint({"forced_decoder_ids": forced_ids})
    samples = add_noise(utterances[1])
    expected = transcribe_with_library(directory, samples)
    assert expected != transcribe_with_library(stock_directory, samples)
    assert load_asr().transcribe(samples) == expected


def test_checkpoint_beams_apply_unless_overridden(write_checkpoint, load_asr, utterances):
    directory, samples = write_checkpoint({"num_beams": 3}), add_noise(utterances[1])
    beam_search, greedy = (
        transcribe_with_library(directory, samples, language="en", num_beams=count)
        for count in (3, 1)
    )
    assert beam_search != greedy
    assert load_asr().transcribe(samples) == beam_search
    assert load_asr(beams=1).transcribe(samples) == greedy
