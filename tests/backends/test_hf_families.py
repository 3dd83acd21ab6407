"""Every speech-to-text family of transformers gives the text of its documented call."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tiny_checkpoints import (
    CHAT_TEMPLATE,
    TOKEN_IDS,
    build_ctc_tokenizer,
    build_ctc_vocabulary,
    build_model,
    get_auto_class,
    save_checkpoint,
)
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils.import_utils import BACKENDS_MAPPING

from pytest_asrdiff.backends.hf.families import FAMILIES
from pytest_asrdiff.backends.hf.language_codes import match_language
from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.types import ArrayAudio, Utterance, resample

pytestmark = pytest.mark.models


def make_audio(seed, seconds=1.0):
    """A tone whose pitch and level change every 50 ms."""
    generator, count = np.random.default_rng(seed), round(seconds * 20)
    pitch = np.repeat(generator.uniform(100, 4000, count), 800)
    level = np.repeat(generator.uniform(0, 0.8, count), 800)
    return (level * np.sin(2 * np.pi * np.cumsum(pitch) / 16000)).astype(np.float32)


def make_utterance(samples, language):
    return Utterance(
        id="it",
        text="",
        audio=ArrayAudio(samples),
        dataset="custom",
        source_location="it",
        language=language,
    )


AUDIO, OTHER_AUDIO = make_audio(0), make_audio(1)


# The documented calls. Each returns a list of texts, and takes the family's own language code.
def call_ctc(model, processor, audio):
    inputs = processor(audio=audio, sampling_rate=16000, return_tensors="pt")
    return processor.batch_decode(model(**inputs).logits.argmax(-1))


def call_generate(model, processor, audio, **arguments):
    rate = processor.feature_extractor.sampling_rate
    inputs = processor(audio=resample(audio, 16000, rate), sampling_rate=rate, return_tensors="pt")
    return processor.batch_decode(model.generate(**inputs, **arguments), skip_special_tokens=True)


def call_transducer(model, processor, audio, **arguments):
    inputs = processor(audio, sampling_rate=16000, **arguments)
    output = model.generate(**inputs, return_dict_in_generate=True)
    return processor.decode(output.sequences, skip_special_tokens=True)


def call_canary(model, processor, audio, source_language):
    inputs = processor.apply_transcription_request(audio, source_language=source_language)
    return processor.decode(model.generate(**inputs), skip_special_tokens=True)


def call_cohere(model, processor, audio, language):
    inputs = processor(audio, sampling_rate=16000, return_tensors="pt", language=language)
    index = inputs.get("audio_chunk_index")
    return processor.decode(
        model.generate(**inputs),
        skip_special_tokens=True,
        audio_chunk_index=index,
        language=language,
    )


def call_cohere_v2(model, processor, audio, language):
    inputs = processor.apply_transcription_request(audio, language=language)
    index = inputs.pop("audio_chunk_index")
    return processor.decode(
        model.generate(**inputs), skip_special_tokens=True, audio_chunk_index=index
    )


def complete_prompt(model, processor, inputs, **arguments):
    tokens = model.generate(**inputs)[:, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, **(arguments or {"skip_special_tokens": True}))


def call_request(model, processor, audio, **arguments):
    return complete_prompt(
        model,
        processor,
        processor.apply_transcription_request(audio, return_tensors="pt", **arguments),
    )


def call_voxtral(model, processor, audio, language):
    arguments = {"model_id": "tiny", "sampling_rate": 16000, "format": ["wav"]}
    return call_request(model, processor, [audio], language=language, **arguments)


def call_flamingo(model, processor, audio, **arguments):
    inputs = processor.apply_transcription_request(audio, return_tensors="pt", **arguments)
    return complete_prompt(model, processor, inputs, skip_special_tokens=True, strip_prefix=True)


def call_structured(model, processor, audio, **arguments):
    audio = resample(audio, 16000, processor.feature_extractor.sampling_rate)
    inputs = processor.apply_transcription_request(audio, return_tensors="pt", **arguments)
    return complete_prompt(model, processor, inputs, return_format="transcription_only")


def call_granite(
    model, processor, audio, prompt="can you transcribe the speech into a written format?"
):
    chat = [{"role": "user", "content": f"<|audio|>{prompt}"}]
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return complete_prompt(model, processor, processor(text, audio, return_tensors="pt"))


CALLS = {
    **dict.fromkeys(["data2vec-audio", "hubert", "sew", "sew-d", "unispeech", "wavlm"], call_ctc),
    **dict.fromkeys(["unispeech-sat", "wav2vec2", "wav2vec2-bert", "wav2vec2-conformer"], call_ctc),
    **dict.fromkeys(
        ["granite_speech5_ctc", "lasr_ctc", "omniasr_ctc", "parakeet_ctc"], call_generate
    ),
    **dict.fromkeys(["parakeet_rnnt", "parakeet_tdt"], call_transducer),
    **dict.fromkeys(["nemotron3_5_asr", "nemotron_asr_streaming"], call_transducer),
    **dict.fromkeys(["moonshine", "moonshine_streaming", "speech-encoder-decoder"], call_generate),
    **dict.fromkeys(
        ["seamless_m4t", "seamless_m4t_v2", "speech_to_text", "speecht5"], call_generate
    ),
    **dict.fromkeys(["kyutai_speech_to_text", "voxtral_realtime"], call_generate),
    **dict.fromkeys(["fun_asr_nano", "glmasr", "nemo_speechlm", "omniasr"], call_request),
    **dict.fromkeys(["moss_transcribe_diarize", "qwen3_asr", "vibevoice_asr"], call_structured),
    **dict.fromkeys(["granite_speech", "granite_speech_plus"], call_granite),
    "audioflamingo3": call_flamingo,
    "canary": call_canary,
    "cohere_asr": call_cohere,
    "cohere_asr_v2": call_cohere_v2,
    "voxtral": call_voxtral,
}
# The parameter that takes the language, and the family's codes for ours.
LANGUAGES = {
    "canary": ("source_language", {"en": "en", "de": "de"}),
    "cohere_asr": ("language", {"en": "en", "de": "de"}),
    "cohere_asr_v2": ("language", {"en": "en", "de": "de"}),
    "fun_asr_nano": ("language", {"en": "English", "ja": "Japanese"}),
    "nemotron3_5_asr": ("language", {"en": "en-US", "th": "th-TH"}),
    "omniasr": ("language", {"en": "eng_Latn", "de": "deu_Latn"}),
    "qwen3_asr": ("language", {"en": "English", "tl": "Filipino"}),
    "seamless_m4t": ("tgt_lang", {"en": "eng", "de": "deu"}),
    "seamless_m4t_v2": ("tgt_lang", {"en": "eng", "de": "deu"}),
    "voxtral": ("language", {"en": "en", "fr": "fr"}),
}
PROMPTED = [
    *("audioflamingo3", "fun_asr_nano", "glmasr", "granite_speech", "granite_speech_plus"),
    *("moss_transcribe_diarize", "nemo_speechlm", "qwen3_asr", "vibevoice_asr"),
]
# The library files these under speech sequence-to-sequence, but they output speech or MIDI.
REJECTED = ["dia", "pop2piano", "vibevoice"]


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    return cache(lambda model_type: save_checkpoint(tmp_path_factory.mktemp("tiny"), model_type))


@pytest.fixture
def load_transcriber(load_backend):
    def load_function(directory, **options):
        options |= {f"generate.{key}": value for key, value in options.pop("generate", {}).items()}
        asr = load_backend("asr", f"hf:{directory}", {"cache": "off"}, **options)
        return lambda samples, language="en": asr.transcribe(make_utterance(samples, language))

    return load_function


def transcribe_with_library(directory, model_type, audio, language="en", **arguments):
    model = get_auto_class(model_type).from_pretrained(directory)
    processor = tf.AutoProcessor.from_pretrained(directory)
    if model_type in LANGUAGES:
        parameter, codes = LANGUAGES[model_type]
        arguments[parameter] = codes[language]
    torch.manual_seed(0)
    (text,) = CALLS[model_type](model, processor, audio.copy(), **arguments)
    return text.strip()


@pytest.mark.parametrize("model_type", CALLS)
def test_text_equals_the_documented_call(get_checkpoint, load_transcriber, model_type):
    directory = get_checkpoint(model_type)
    transcribe = load_transcriber(directory)
    cases = [(AUDIO, "en"), (OTHER_AUDIO, "en")]
    if model_type in LANGUAGES:
        cases.append((AUDIO, list(LANGUAGES[model_type][1])[1]))
    expected = [transcribe_with_library(directory, model_type, *case) for case in cases]
    assert len(set(expected)) == len(cases), "the audio or the language doesn't change the text"
    assert [transcribe(*case) for case in cases] == expected
    assert isinstance(transcribe(AUDIO[:8]), str)


def test_every_family_of_the_library_is_tested_or_rejected():
    families = {
        model_type
        for task in ("CTC", "RNNT", "TDT", "SPEECH_SEQ_2_SEQ")
        for model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    }
    # The source is searched, since importing every processor needs the vision libraries.
    models_directory = Path(tf.models.__file__).parent
    families |= {
        model_type
        for model_type in PROCESSOR_MAPPING_NAMES
        for file in (models_directory / model_type_to_module_name(model_type)).glob(
            "processing_*.py"
        )
        if "def apply_transcription_request" in file.read_text()
    }
    assert families == {*CALLS, *REJECTED, "whisper"}
    assert set(FAMILIES) == set(CALLS) - set(modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES)


@pytest.mark.parametrize("model_type", [*REJECTED, "qwen2_audio", "bert"])
def test_other_family_is_rejected(load_transcriber, tmp_path, model_type):
    tf.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    with pytest.raises(BackendError, match=rf"{model_type} is not a speech rec.*py:MODULE:NAME"):
        load_transcriber(tmp_path / "model")(AUDIO)


@pytest.mark.parametrize("model_type", PROMPTED)
def test_prompt_reaches_the_model(get_checkpoint, load_transcriber, model_type):
    directory = get_checkpoint(model_type)
    expected = transcribe_with_library(directory, model_type, AUDIO, prompt="Drug names")
    assert expected != transcribe_with_library(directory, model_type, AUDIO)
    assert load_transcriber(directory, prompt="Drug names")(AUDIO) == expected


@pytest.mark.parametrize("model_type", sorted(LANGUAGES.keys() - {"voxtral"}))
def test_missing_language_is_an_error(get_checkpoint, load_transcriber, model_type):
    with pytest.raises(BackendError, match="no language 'cy'"):
        load_transcriber(get_checkpoint(model_type))(AUDIO, "cy")


def test_language_option_overrides_the_data(get_checkpoint, load_transcriber):
    directory = get_checkpoint("seamless_m4t_v2")
    expected = transcribe_with_library(directory, "seamless_m4t_v2", AUDIO, "de")
    assert load_transcriber(directory, language="de-AT")(AUDIO, "en") == expected


@pytest.mark.parametrize(
    ("language", "codes", "expected"),
    [
        ("de", "eng deu gsw", "deu"),
        ("de", "auto enGB de-DE", "de-DE"),
        ("de-AT", "de de-DE", "de"),
        ("pt-BR", "pt pt-PT pt-BR", "pt-BR"),
        ("nb", "nn no da", "no"),
        ("no", "nno nob dan", "nob"),
        ("tl", "fil fi", "fil"),
        ("fil", "tgl fin", "tgl"),
        ("zh", "cmn_Hant cmn yue", "cmn"),
        ("zh", "cmn_hant cmn_hans", "cmn_hans"),
        ("zh", "zh-TW zh-ZH zh-CN", "zh-CN"),
        ("ar", "ary arz arb", "arb"),
        ("en", "de_DE en_XX", "en_XX"),
        ("sr", "srp-script_latin hrv", "srp-script_latin"),
    ],
)
def test_language_is_matched_to_the_model_code(language, codes, expected):
    assert match_language(language, codes.split()) == expected


@pytest.mark.parametrize(
    ("language", "codes", "message"),
    [
        ("nb", "da sv", "no language 'nb'"),
        ("bs", "hr sr", "no language 'bs'"),
        ("yue", "cmn zh", "no language 'yue'"),
        ("sr", "srp-script_latin srp-script_cyrillic", "several codes"),
    ],
)
def test_similar_or_ambiguous_language_is_an_error(language, codes, message):
    with pytest.raises(BackendError, match=message):
        match_language(language, codes.split())


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("wav2vec2", {"prompt": "x"}, "prompt = 'x', but a CTC model"),
        ("wav2vec2", {"generate": {"num_beams": 1}}, "generate = .*CTC model"),
        ("wav2vec2", {"beams": 2}, "beams = 2, but a CTC model"),
        ("canary", {"prompt": "x"}, "canary model takes none"),
        ("canary", {"task": "translate"}, "only Whisper"),
        ("parakeet_tdt", {"beams": 2}, "decoded greedily"),
        ("parakeet_tdt", {"generate": {"repetition_penalty": 2.0}}, "decoded greedily"),
        ("moonshine", {"generate": {"num_beam": 2}}, "num_beam can't be set.*num_beams"),
        ("moonshine", {"generate": {"no_speech_threshold": 0.5}}, "no_speech_threshold can't"),
        ("moonshine", {"generate": {"num_return_sequences": 2}}, "num_return_sequences can't"),
        ("moonshine", {"generate": {"top_p": 0.5}}, "(?s)invalid.*top_p"),
        ("moonshine", {"generate": {"length_penalty": 2.0}}, "(?s)invalid.*length_penalty"),
        ("moonshine", {"generate": {"max_length": 5}}, "max_new_tokens overrides"),
        ("moonshine", {"generate": {"num_beams": 2}, "beams": 2}, "both set"),
        ("moonshine", {"language": "de"}, "takes no language"),
    ],
)
def test_option_that_would_be_ignored_is_an_error(
    get_checkpoint, load_transcriber, model_type, options, message
):
    with pytest.raises(BackendError, match=message):
        load_transcriber(get_checkpoint(model_type), **options)(AUDIO)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("source", ["option", "checkpoint"])
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "length_penalty": 2.0},
        {"do_sample": True, "temperature": 2.0},
        {"max_new_tokens": 3},
    ],
)
def test_generation_settings_apply(get_checkpoint, load_transcriber, tmp_path, source, settings):
    stock = get_checkpoint("moonshine")
    expected = transcribe_with_library(stock, "moonshine", AUDIO, **settings)
    assert expected != transcribe_with_library(stock, "moonshine", AUDIO)
    if source == "option":
        transcribe = load_transcriber(stock, generate=settings)
    else:
        directory = save_checkpoint(tmp_path / "model", "moonshine")
        update_json(directory / "generation_config.json", return_dict_in_generate=True, **settings)
        transcribe = load_transcriber(directory)
    transcribe(OTHER_AUDIO)
    assert transcribe(AUDIO) == expected


@pytest.mark.parametrize(("model_type", "token_count"), [("omniasr", 440), ("speecht5", 58)])
def test_default_length_limit_is_not_20_tokens(load_transcriber, tmp_path, model_type, token_count):
    positions = {"max_text_positions": 60} if model_type == "speecht5" else {}
    directory = save_checkpoint(tmp_path / "model", model_type, **positions)
    settings = {"max_new_tokens": token_count, "suppress_tokens": list(TOKEN_IDS.values())}
    update_json(directory / "generation_config.json", **settings)
    expected = transcribe_with_library(directory, model_type, AUDIO)
    update_json(directory / "generation_config.json", max_new_tokens=None)
    assert len(transcribe_with_library(directory, model_type, AUDIO)) < len(expected)
    assert load_transcriber(directory)(AUDIO) == expected


@pytest.mark.parametrize(
    ("model_type", "output"),
    [
        ("qwen3_asr", "language English<asr_text>one two"),
        ("vibevoice_asr", '[{"Start": 0, "Content": "one"}, {"Start": 1, "Content": "two"}]'),
        ("moss_transcribe_diarize", "[0.0][S01]one[0.5][0.5][S02]two[1.0]"),
        ("audioflamingo3", 'The spoken content of the audio is "one two".'),
    ],
)
def test_structured_output_is_parsed(
    get_checkpoint, load_transcriber, monkeypatch, model_type, output
):
    directory = get_checkpoint(model_type)
    tokens = tf.AutoTokenizer.from_pretrained(directory)(output, return_tensors="pt").input_ids
    monkeypatch.setattr(
        tf.GenerationMixin, "generate", lambda _, input_ids, **__: torch.cat([input_ids, tokens], 1)
    )
    assert load_transcriber(directory)(AUDIO) == "one two"


@pytest.mark.parametrize(
    "model_type", ["cohere_asr", "cohere_asr_v2", "glmasr", "qwen3_asr", "voxtral"]
)
def test_long_audio_is_left_to_a_model_that_supports_it(
    get_checkpoint, load_transcriber, model_type
):
    directory, audio = get_checkpoint(model_type), make_audio(2, seconds=40)
    expected = transcribe_with_library(directory, model_type, audio)
    assert load_transcriber(directory)(audio) == expected


@pytest.mark.parametrize("model_type", ["canary", "glmasr"])
def test_audio_over_the_model_limit_is_split_at_a_pause(load_transcriber, tmp_path, model_type):
    directory = save_checkpoint(tmp_path / "model", model_type)
    if model_type == "glmasr":
        update_json(directory / "processor_config.json", max_audio_len=55)
    pause = np.zeros(2400, np.float32)
    chunks = np.r_[make_audio(2, seconds=16), pause], np.r_[pause, make_audio(3, seconds=16)]
    expected = " ".join(transcribe_with_library(directory, model_type, chunk) for chunk in chunks)
    assert load_transcriber(directory)(np.concatenate(chunks)) == expected


@pytest.mark.parametrize("model_type", ["qwen3_asr", "speech_to_text"])
def test_dither_is_seeded(load_transcriber, tmp_path, model_type):
    directory = save_checkpoint(tmp_path / "model", model_type)
    undithered = transcribe_with_library(directory, model_type, AUDIO)
    processor = tf.AutoProcessor.from_pretrained(directory)
    processor.feature_extractor.dither = 0.5 if model_type == "qwen3_asr" else 10_000
    processor.save_pretrained(directory)
    expected = transcribe_with_library(directory, model_type, AUDIO)
    assert load_transcriber(directory)(AUDIO) == expected != undithered


@pytest.mark.parametrize("model_type", ["parakeet_tdt", "canary", "qwen3_asr"])
def test_nan_logits_are_an_error(load_transcriber, tmp_path, model_type):
    file = save_checkpoint(tmp_path / "model", model_type) / "model.safetensors"
    weights = {
        key: value * torch.nan if value.ndim == 2 else value
        for key, value in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(BackendError, match="NaN"):
        load_transcriber(file.parent)(AUDIO)


@pytest.mark.parametrize("model_type", ["parakeet_tdt", "qwen3_asr", "moonshine"])
def test_missing_vocabulary_is_an_error(load_transcriber, tmp_path, model_type):
    (save_checkpoint(tmp_path / "model", model_type) / "tokenizer.json").unlink()
    with pytest.raises(BackendError, match="processor can't be read"):
        load_transcriber(tmp_path / "model")(AUDIO)


def test_float32_codec_of_a_half_precision_model(load_transcriber, tmp_path):
    directory = save_checkpoint(tmp_path / "model", "kyutai_speech_to_text")
    update_json(directory / "config.json", dtype="bfloat16")
    expected = transcribe_with_library(directory, "kyutai_speech_to_text", AUDIO)
    assert load_transcriber(directory)(AUDIO) == expected


def test_missing_library_names_the_extra(get_checkpoint, load_transcriber, monkeypatch):
    directory = get_checkpoint("granite_speech")
    message = BACKENDS_MAPPING["torchaudio"][1]
    monkeypatch.setitem(BACKENDS_MAPPING, "torchaudio", (lambda: False, message))
    with pytest.raises(BackendError, match=r"(?s)torchaudio.*pytest-asrdiff\[audio-lm\]"):
        load_transcriber(directory)(AUDIO)


def test_chat_template_does_not_see_the_current_date(load_transcriber, tmp_path):
    directory = save_checkpoint(tmp_path / "model", "granite_speech")
    template = directory / "chat_template.jinja"
    template.write_text("2026-01-01" + CHAT_TEMPLATE)
    expected = transcribe_with_library(directory, "granite_speech", AUDIO)
    template.write_text("{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)
    assert transcribe_with_library(directory, "granite_speech", AUDIO) != expected
    assert load_transcriber(directory)(AUDIO) == expected


def test_multilingual_decoder_gets_its_language_token(load_transcriber, tmp_path):
    model_type = "speech-encoder-decoder"
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *list(build_ctc_vocabulary())[60:]]
    tokenizer = tf.MBart50Tokenizer(vocab=[(piece, 0.0) for piece in pieces])
    directory = tmp_path / "model"
    for part in (
        build_model(model_type),
        tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer),
    ):
        part.save_pretrained(directory)
    update_json(directory / "generation_config.json", no_repeat_ngram_size=1)
    token_ids = tokenizer.convert_tokens_to_ids(["en_XX", "de_DE"])
    english, german = (
        transcribe_with_library(directory, model_type, AUDIO, forced_bos_token_id=token_id)
        for token_id in token_ids
    )
    transcribe = load_transcriber(directory)
    assert transcribe(AUDIO, "en") == english != german == transcribe(AUDIO, "de")
    update_json(directory / "generation_config.json", forced_bos_token_id=token_ids[1])
    assert load_transcriber(directory)(AUDIO, "en") == german


@pytest.fixture
def mms_directory(tmp_path):
    """English and German have adapters. French has only a vocabulary."""
    directory, config = tmp_path / "model", {"adapter_attn_dim": 4, "do_stable_layer_norm": True}
    save_checkpoint(directory, "wav2vec2", **config)
    vocabularies = {
        "eng": build_ctc_vocabulary(),
        "deu": build_ctc_vocabulary("가", size=50),
        "fra": build_ctc_vocabulary("あ", size=50),
    }
    tokenizer = build_ctc_tokenizer(directory, vocabularies, target_lang="eng")
    tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(directory)
    for code in ("eng", "deu"):
        model = build_model("wav2vec2", vocab_size=len(vocabularies[code]), **config)
        weights = {key: torch.randn_like(value) for key, value in model._get_adapters().items()}
        save_file(weights, directory / f"adapter.{code}.safetensors")
    return directory


def test_mms_uses_each_language_adapter_in_concurrent_calls(mms_directory, load_transcriber):
    model = tf.AutoModelForCTC.from_pretrained(mms_directory)
    processor, expected = tf.AutoProcessor.from_pretrained(mms_directory), {}
    audios = [make_audio(seed) for seed in range(4)]
    for language, code in {"en": "eng", "de": "deu"}.items():
        processor.tokenizer.set_target_lang(code)
        model.load_adapter(code)
        for index, audio in enumerate(audios):
            (expected[index, language],) = call_ctc(model, processor, audio)
    assert len(set(expected.values())) == len(expected)
    transcribe, cases = load_transcriber(mms_directory), sorted(expected)
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda case: transcribe(audios[case[0]], case[1]), cases)
        assert dict(zip(cases, texts, strict=True)) == expected


@pytest.mark.parametrize(
    ("language", "message"),
    [("fr", r"no adapter\.fra\.safetensors"), ("cy", "no language 'cy'"), ("de", "differ in")],
)
def test_mms_without_a_complete_adapter_is_an_error(
    mms_directory, load_transcriber, language, message
):
    save_file({"lm_head.bias": torch.zeros(50)}, mms_directory / "adapter.deu.safetensors")
    with pytest.raises(BackendError, match=message):
        load_transcriber(mms_directory)(AUDIO, language)


def test_mms_runs_its_own_weights_for_the_saved_language(mms_directory, load_transcriber):
    (mms_directory / "adapter.eng.safetensors").unlink()
    expected = transcribe_with_library(mms_directory, "wav2vec2", AUDIO)
    assert load_transcriber(mms_directory)(AUDIO) == expected


def test_mms_adapter_in_pickle_format_is_an_error(mms_directory, load_transcriber):
    (mms_directory / "adapter.eng.safetensors").rename(mms_directory / "adapter.eng.bin")
    with pytest.raises(BackendError, match=r"no adapter\.eng\.safetensors"):
        load_transcriber(mms_directory)(AUDIO)


def test_mms_adapter_without_its_vocabulary_is_an_error(mms_directory, load_transcriber):
    tokenizer = build_ctc_tokenizer(mms_directory)
    tokenizer.save_pretrained(mms_directory)
    with pytest.raises(BackendError, match="safetensors would not be loaded"):
        load_transcriber(mms_directory)(AUDIO)


def test_mms_adapter_never_overwrites_a_peft_adapter(mms_directory, load_transcriber):
    import peft

    model = tf.AutoModelForCTC.from_pretrained(mms_directory)
    config = peft.LoraConfig(target_modules=["lm_head"])
    peft.get_peft_model(model, config).save_pretrained(mms_directory, save_embedding_layers=False)
    with pytest.raises(BackendError, match="would overwrite"):
        load_transcriber(mms_directory)(AUDIO)
