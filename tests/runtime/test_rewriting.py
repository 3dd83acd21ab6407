"""Running transformations by name: custom ones, invalid input and the cache."""

import subprocess
import sys

import pytest

from pytest_asrdiff import transform
from pytest_asrdiff.errors import AsrdiffError, SettingError
from pytest_asrdiff.runtime import rewriting


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(rewriting, "_custom_transformations", {})


def test_custom_transformation_builds_cases(make_session):
    @transform.register
    def swap_words(text):
        return [text, text.upper(), "", text.replace("on", "off"), text.replace("lamp", "fan")]

    cases = rewriting.apply_transformation(
        make_session(), "swap_words", "Turn on the lamp.", words=["lamp"]
    )
    assert rewriting.get_transformation_names()[5:] == ("swap_words",)
    assert [(case.follow_up, case.aimed_at, case.changed) for case in cases] == [
        ("Turn on the fan.", ("lamp",), ("fan",)),
        ("Turn off the lamp.", ("lamp",), ("off",)),
    ]


def test_custom_transformation_is_uncached_and_accepts_any_language(make_session):
    results = iter(["ja bitte", None])
    transform.register(name="polite")(lambda text: next(results))
    session = make_session(language="de")
    assert [case.changed for case in rewriting.apply_transformation(session, "polite", "ja")] == [
        ("bitte",)
    ]
    assert rewriting.apply_transformation(session, "polite", "ja") == []


def test_custom_transformation_must_return_text(make_session):
    transform.register(len)
    with pytest.raises(SettingError, match="'len' returned 2,"):
        rewriting.apply_transformation(make_session(), "len", "go")


@pytest.mark.parametrize(
    ("function", "name", "message"),
    [
        (repr, "tense", "name='tense'.*built-in"),
        (repr, "ascii", "name='ascii'.*builtins.ascii"),
        (lambda text: text, None, "name='<lambda>'"),
        ("polite", None, r"register\('polite'\)"),
    ],
)
def test_register_rejects_invalid_arguments(function, name, message):
    transform.register(ascii)
    with pytest.raises(SettingError, match=message):
        transform.register(function, name=name)


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("plural", "a b c", {}, "Did you mean 'plurality'"),
        ("tense", None, {}, "text=None"),
        ("tense", "a b c", {"words": "cat"}, "words='cat'"),
        ("tense", "a b c", {"seed": "1"}, "seed='1'"),
    ],
)
def test_rewrite_rejects_invalid_arguments(make_session, name, text, options, message):
    with pytest.raises(AsrdiffError, match=message):
        rewriting.apply_transformation(make_session(), name, text, **options)


def test_built_in_transformations_reject_other_languages(make_session):
    for name in rewriting.get_transformation_names():
        with pytest.raises(SettingError, match=f"--asr-language=de: {name} "):
            rewriting.apply_transformation(make_session(language="de"), name, "der Hund bellt laut")


def test_each_session_loads_its_corpus_once(make_session, tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("A boulder fell.")
    session = make_session(corpus="corpus.txt", cache="off")
    rewriting.apply_transformation(session, "homophone", "bolder")
    corpus.unlink()
    (case,) = rewriting.apply_transformation(session, "homophone", "bolder", seed=1)
    assert case.follow_up == "A boulder fell."


def test_cache_key_includes_corpus(make_session, tmp_path):
    for sentence in ("A boulder fell.", "She sat on a boulder."):
        (tmp_path / "corpus.txt").write_text(sentence)
        (case,) = rewriting.apply_transformation(
            make_session(corpus="corpus.txt"), "homophone", "bolder"
        )
        assert case.follow_up == sentence


@pytest.mark.models
def test_cached_run_imports_no_slow_library(make_session, tmp_path):
    text = "The boy sees the sun."
    session = make_session()
    expected = [
        rewriting.apply_transformation(session, name, text)
        for name in rewriting.get_transformation_names()
    ]
    assert all(expected)
    script = f"""
import sys
from pathlib import Path
from pytest_asrdiff.runtime import rewriting
from pytest_asrdiff.runtime.session import Session
from pytest_asrdiff.config.settings import load_settings
session = Session(
    load_settings({{"cache": "cache"}}, working_directory=Path.cwd(), root_directory=Path.cwd())
)
assert "distilbert-base-uncased" in rewriting.describe_model(session)
names = rewriting.get_transformation_names()
print([rewriting.apply_transformation(session, name, {text!r}) for name in names])
print({{"torch", "transformers", "inflect", "HanTa", "lemminflect", "nlpaug"}} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines() == [repr(expected), "set()"]
