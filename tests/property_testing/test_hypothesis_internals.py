"""What users see if Hypothesis renames a private name."""

import ast
import re
from importlib.metadata import version
from pathlib import Path

import hypothesis
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pytest_asrdiff as ad
from pytest_asrdiff import strategies as speech
from pytest_asrdiff.property_testing import hypothesis_internals

PUBLIC_NAMES = {
    "hypothesis": hypothesis.__all__,
    "hypothesis.database": hypothesis.database.__all__,
    "hypothesis.errors": [name for name in dir(hypothesis.errors) if not name.startswith("_")],
    "hypothesis.strategies": st.__all__,
}
PRIVATE_ATTRIBUTES = re.compile(
    r"_hypothesis_internal_|hypothesis_explicit_examples|\.hypothesis\._|\bconjecture_data\b"
)


def run_property(strategy, *, fails=False):
    @ad.speech_settings(max_examples=3, database=None)
    @given(value=strategy)
    def check_value(value):
        assert not fails

    check_value()


def assert_explains_fix(error, name):
    assert version("hypothesis") in str(error)
    assert name in str(error)
    assert f"hypothesis=={hypothesis_internals.TESTED_VERSION}" in str(error)


@pytest.mark.parametrize(
    "name",
    [
        "control.current_build_context",
        "control.cleanup",
        "database.choices_to_bytes",
        "database.choices_from_bytes",
    ],
)
def test_missing_function_is_an_error(name, monkeypatch):
    module_name, function_name = name.split(".")
    module = getattr(hypothesis, module_name)
    # Hypothesis calls these itself, so remove them from a copy of its module.
    module_copy = type(module)(module.__name__)
    vars(module_copy).update(vars(module))
    monkeypatch.delattr(module_copy, function_name)
    monkeypatch.setattr(hypothesis, module_name, module_copy)
    with pytest.raises(ad.AsrdiffError) as caught:
        run_property(speech.sentences(["Go home."]), fails=True)
    assert_explains_fix(caught.value, name)


def test_missing_name_affects_only_tests_that_need_it(monkeypatch):
    monkeypatch.delattr(hypothesis.control, "cleanup")
    run_property(speech.numbers())
    with pytest.raises(ad.AsrdiffError, match="cleanup"):
        run_property(speech.sentences())


@pytest.mark.parametrize("constant", ["_SEED", "_EXPLICIT_EXAMPLES", "_DATABASE_KEY"])
def test_renamed_attribute_is_an_error_and_not_a_pass_or_a_skip(constant, monkeypatch):
    monkeypatch.setattr(hypothesis_internals, constant, "_renamed")

    @ad.speech_settings(database=None)
    @given(value=st.booleans())
    @example(value=False)
    def check_value(value):
        assert not value

    with pytest.raises(BaseException) as caught:
        check_value()
    assert caught.type is ad.AsrdiffError
    assert_explains_fix(caught.value, "_renamed")


def test_no_other_module_uses_private_names():
    for path in Path(ad.__file__).parent.rglob("*.py"):
        source = path.read_text()
        if path.name == "hypothesis_internals.py" or not re.search(
            r"(from|import) hypothesis\b|\.hypothesis\._|_hypothesis_internal_", source
        ):
            continue
        assert not PRIVATE_ATTRIBUTES.search(source), path
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import(names=aliases):
                    assert not any(alias.name.startswith("hypothesis.") for alias in aliases), path
                case ast.ImportFrom(module=str(module), names=aliases) if (
                    module.partition(".")[0] == "hypothesis"
                ):
                    names = {alias.name for alias in aliases}
                    assert names <= set(PUBLIC_NAMES.get(module, ())), path
                case ast.Attribute(value=ast.Name(id="hypothesis"), attr=name):
                    assert name in hypothesis.__all__, path
