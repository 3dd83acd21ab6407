"""Language columns that hold names, three-letter codes, locales or class labels."""

import csv
from types import SimpleNamespace

import datasets
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.backends.faster_whisper import FasterWhisperASR
from pytest_asrdiff.config.settings import Settings
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import DataError


@pytest.fixture
def load_languages(tmp_path):
    def load_languages(header, *rows, **options):
        path = tmp_path / "manifest.csv"
        path.write_text(f"text;{header}\n" + "".join(f"hallo;{row}\n" for row in rows))
        return [utterance.language for utterance in ad.load_recordings(path, **options)]

    return load_languages


def test_names_and_codes_are_converted(load_languages):
    expected = {
        **dict.fromkeys(["de", "German", "GERMAN", "Deutsch", "allemand", "deu", "ger"], "de"),
        **dict.fromkeys(["中文", "Mandarin", "Mandarin Chinese", "cmn"], "zh"),
        **dict.fromkeys(["English (US)", "English (United States)", "American English"], "en-US"),
        **dict.fromkeys(["", "NA", "N/A", "unknown", "None", "und"], None),
        **{code: code for code in ["zh-CN", "en_us", "yue", "nan-TW", "jw", "no"]},
        **{code: code for code in ["tl", "fil", "jv", "tok", "mhr", "cnh", "ceb", "rm-sursilv"]},
        **dict.fromkeys(["Indian English", "India English", "English (Indian)"], "en-IN"),
        "South African English": "en-ZA",
        "US English": "en-US",
        "tgl": "tl",
        "de_AT.UTF-8": "de_AT",
        "eng_Latn": "en_Latn",
        "Cantonese": "yue",
        "Franc\u0327ais": "fr",
    }
    assert dict(zip(expected, load_languages("language", *expected), strict=True)) == expected


@pytest.mark.parametrize(
    "value",
    [
        *("Germna", "3", "jp", "nan", "mul", "mix", "ALL", "Non English", "No English"),
        *("German and English", "German, English", "Chinese English", "Thai English"),
        *("en, de", "en,de", "de en", "en/fr"),
    ],
)
def test_unrecognized_language_is_an_error(load_languages, value):
    with pytest.raises(DataError, match=f'row 3: .*"{value}"'):
        load_languages("language", "de", value)
    assert load_languages("language", "de", value, columns={"language": ""}) == [None, None]


def test_two_language_columns_must_agree(load_languages):
    assert load_languages("language;locale", "German;de-AT", "French;fr") == ["de-AT", "fr"]
    with pytest.raises(DataError, match="language, locale"):
        load_languages("language;locale", "German;de", "French;en")


@pytest.mark.parametrize("column", ["language", "lang_id"])
def test_class_labels_are_read_by_name(tmp_path, column):
    dataset = datasets.Dataset.from_dict({"text": ["hallo", "hello"], column: [1, 0]})
    dataset = dataset.cast_column(column, datasets.ClassLabel(names=["English", "German"]))
    dataset.to_parquet(tmp_path / "data.parquet")
    for source in (dataset, tmp_path / "data.parquet"):
        assert [utterance.language for utterance in ad.load_recordings(source)] == ["de", "en"]


def test_language_name_selects_the_normalizer(project):
    # The English normalizer drops "er" and "um" as hesitations.
    project.write_file("data.csv", "text,hyp,language\ner kommt um acht,kommt acht,German\n")
    (score,) = project.run_with_report("--asr=column:hyp", "--asr-data=data.csv")[1]["scores"]
    assert (score["errors"], score["words"]) == (2, 4)


def test_names_give_the_languages_of_real_recordings(shared, tmp_path):
    originals = ad.load_recordings(shared / "multilingual")
    names = {"de": "Deutsch", "zh-CN": "Chinese (China)"}
    with (tmp_path / "manifest.csv").open("w", newline="") as file:
        rows = [(u.audio.path, u.text, names[u.language]) for u in originals]
        csv.writer(file).writerows([("audio", "text", "language"), *rows])
    assert [u.language for u in ad.load_recordings(tmp_path)] == [u.language for u in originals]


@pytest.mark.parametrize("column", ["spoken_language", "audioLang", "lang_id"])
def test_nonstandard_column_must_contain_languages(load_languages, column):
    assert load_languages(column, "German", "N/A") == ["de", None]
    assert load_languages(column, "3", "N/A") == [None, None]
    with pytest.raises(DataError, match='"3"'):
        load_languages(column, "German", "3")


WHISPER_CODES = [("Filipino", "tl"), ("tgl", "tl"), ("Javanese", "jw"), ("jw", "jw"), ("nb", "no")]


@pytest.mark.parametrize(("cell", "expected"), WHISPER_CODES)
def test_hf_whisper_receives_its_language_code(load_languages, cell, expected):
    from pytest_asrdiff.backends.hf.whisper import WhisperPrompt

    config = SimpleNamespace(lang_to_id={f"<|{expected}|>": 1}, language=expected)
    model = SimpleNamespace(generation_config=config, config=SimpleNamespace(vocab_size=51_865))
    (language,) = load_languages("language", cell)
    arguments = WhisperPrompt(model, None, None, None).build_generate_arguments(language)
    assert arguments["language"] == expected


@pytest.mark.parametrize(("cell", "expected"), [*WHISPER_CODES, ("nb", "nb")])
def test_faster_whisper_receives_its_language_code(load_languages, tmp_path, cell, expected):
    asr = FasterWhisperASR(
        Spec.parse("asr", "faster-whisper:tiny", tmp_path), Settings(working_directory=tmp_path)
    )
    asr._keywords, asr._is_sampling = {}, False
    asr._model = SimpleNamespace(
        supported_languages=[expected],
        hf_tokenizer=SimpleNamespace(token_to_id=len),
        transcribe=lambda _, language, **options: (
            [SimpleNamespace(text=language, avg_logprob=0)],
            None,
        ),
    )
    assert asr.transcribe([], *load_languages("language", cell)) == expected
