import fakes
import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.checks.findings import Finding
from pytest_asrdiff.checks.metamorphic import (
    AsdfMetrics,
    PhonemeRate,
    Relation,
    TransformationYield,
    check_follow_ups,
)
from pytest_asrdiff.runtime import rewriting
from pytest_asrdiff.text_transforms.base import Case

PLURAL = Case("plurality", "open the red door now", "open the red doors now", ("door",), ("doors",))
DELETION = Case("adjacent_deletion", "open the red door now", "open red now", ("red",), ())
HOMOPHONE = Case("homophone", "I see you", "The sea is calm", ("see",), ("sea",), False)


def load_substituting_asr(hypotheses):
    return ad.load_asr(lambda samples: hypotheses.get(text := fakes.perfect(samples), text))


@pytest.mark.parametrize(
    ("case", "source", "follow_up", "verdict", "broken", "missed"),
    [
        (PLURAL, None, None, "pass", (), ()),
        (PLURAL, None, "open the red door now", "fail", (), ("doors",)),
        (PLURAL, None, "open the bed doors now", "fail", ("red",), ()),
        (PLURAL, None, "", "fail", ("open", "the", "red", "now"), ("doors",)),
        (PLURAL, "open the bed door now", "open the bed doors now", "pass", (), ()),
        (PLURAL, "open", "open the red doors now", "inconclusive", (), ()),
        (DELETION, None, None, "pass", (), ()),
        (DELETION, None, "open the red now", "fail", (), ("the",)),
        (DELETION, None, "open red cow", "fail", ("now",), ()),
        (HOMOPHONE, None, "The sea is palm", "pass", (), ()),
        (HOMOPHONE, None, "The see is calm", "fail", (), ("sea",)),
    ],
)
def test_the_relation(case, source, follow_up, verdict, broken, missed):
    hypotheses = {case.source: source, case.follow_up: follow_up}
    asr = load_substituting_asr({key: text for key, text in hypotheses.items() if text is not None})
    result = ad.measure_metamorphic(asr, ad.load_tts(fakes.voice), case)
    (relation,) = result.relations
    assert (result.verdict, relation.broken, relation.missed) == (verdict, broken, missed)


def test_a_failure_shows_both_diffs():
    asr = load_substituting_asr({PLURAL.follow_up: "open the bed doors now"})
    with pytest.raises(ad.CheckFailed, match=r'(?s)"red".*source.*follow-up') as failure:
        ad.assert_metamorphic(asr, ad.load_tts(fakes.voice), PLURAL)
    assert str(failure.value).count("REF:") == str(failure.value).count("audio:") == 2
    assert failure.value.result.reason == "over_limit"


def test_limits_are_fractions_over_all_cases():
    asr, tts = (
        load_substituting_asr({PLURAL.follow_up: "open the bed door now"}),
        ad.load_tts(fakes.voice),
    )
    cases = [PLURAL, DELETION]  # One of 7 unchanged words is lost, and one of 2 changes is missed.
    assert ad.measure_metamorphic(asr, tts, cases, max_broken=0.15, max_missed=0.5)
    assert not ad.measure_metamorphic(asr, tts, cases, max_broken=0.14, max_missed=0.5)
    assert not ad.measure_metamorphic(asr, tts, cases, max_broken=0.15, max_missed=0.4)


@pytest.mark.parametrize(("cases", "expected"), [([], "no cases"), ("a text", "not a case")])
def test_invalid_cases_are_rejected(cases, expected):
    with pytest.raises(ad.AsrdiffError, match=expected):
        ad.measure_metamorphic(load_substituting_asr({}), ad.load_tts(fakes.voice), cases)


@pytest.fixture
def deletion_only(monkeypatch):
    monkeypatch.setattr(rewriting, "get_transformation_names", lambda: ("adjacent_deletion",))


def test_asdfs_metrics_yields_and_phonemes(deletion_only):
    texts = ["clean the big kitchen floor today", "we like green tea a lot", "nobody hears this"]
    good = ad.load_asr(fakes.make_replacing_asr("nobody", "anybody"), label="good")
    bad = ad.load_asr(
        lambda x: (
            fakes.kitten(x).replace("nobody", "noddy").replace("the kitten today", "a kitten")
        ),
        label="bad",
    )
    rows = check_follow_ups(
        [good, bad], ad.load_tts(fakes.voice), texts, round_size=9, max_broken=None, confirm=False
    ).rows
    (metrics,), (yield_,) = rows.select(AsdfMetrics), rows.select(TransformationYield)
    assert (metrics.total_corpus_text, metrics.total_corpus_failed_text) == (3, 1)
    assert metrics.corpus_failed_text_percentage == 1 / 3
    assert metrics.corpus_failed_cases_percentage == 1 / 6
    assert (metrics.total_transformed_text, metrics.total_transformed_failed_cases) == (1, 1)
    assert metrics.transformed_failed_cases_percentage == 1 / 2
    assert (yield_.tried, yield_.applied, yield_.texts, yield_.new_failures) == (1, 1, 1, 1)
    assert rows.select(Relation)[0].follow_up == "clean the kitchen today"
    rates = {
        p.phoneme: (p.missed, p.said)
        for p in rows.select(PhonemeRate)
        if (p.asr, p.set) == ("bad", "custom")
    }
    assert (rates["CH"], rates["K"], rates["L"]) == ((1, 1), (1, 3), (0, 4))
    assert {finding.origin for finding in rows.select(Finding)} == {"transformed"}


@pytest.mark.models
def test_the_built_in_test_fails_a_model_that_is_overfit_to_the_corpus(project):
    project.write_file(
        "overfit.py",
        "import fakes\nfrom pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH\n"
        "def transcribe(x):\n    known = fakes.perfect(x) in "
        "BUILT_IN_CORPUS_PATH.read_text().splitlines()\n    return fakes.perfect(x) if known "
        "else fakes.substitute_words(x)\n",
    )
    flags = ["-k", "metamorphic", "--asr-follow-ups=8"]
    asr_flag = "--asr=good=py:fakes:perfect,overfit=py:overfit:transcribe"
    result, report = project.run_with_report(asr_flag, *flags, relations=True, subprocess=True)
    result.assert_outcomes(failed=1)
    assert [check["reason"] for check in report["checks"]] == ["over_limit"]
    result.stdout.fnmatch_lines(["*overfit *5.0%*"])
    assert not any(r["broken"] for r in report["relations"] if r["asr"] == "good")
    assert [s["errors"] for s in report["scores"] if s["set"] == "corpus"] == [0, 0]


def test_another_language_gets_a_note_and_no_test(project):
    project.write_file("de.txt", "Mach das Licht aus.\n")
    flags = ["--asr=py:fakes:perfect", "--asr-corpus=de.txt", "--asr-language=de"]
    result = project.run(*flags, "-k", "not robustness", relations=True)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*English-only: there is no test_metamorphic*"])
