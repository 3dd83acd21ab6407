import re

import fakes
import hypothesis
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

import pytest_asrdiff as ad
from pytest_asrdiff import strategies as speech
from pytest_asrdiff.runtime.context import get_session

DIGITS = st.sampled_from(range(10))


def run_property(function, values=DIGITS, *, below=False, **options):
    decorators = [given(value=values), ad.speech_settings(**{"database": None, **options})]
    for decorate in reversed(decorators) if below else decorators:
        function = decorate(function)
    with get_session().capture_results() as results:
        function()
    return results


def assert_below_seven(value):
    assert value < 7


@pytest.mark.parametrize("below", [False, True])
def test_failure_rate_decides_the_verdict(below):
    (result,) = run_property(assert_below_seven, below=below, max_failure_rate=0.3)
    assert (result.verdict, result.failures, result.examples) == ("pass", 3, 10)
    with pytest.raises(ad.CheckFailed, match=r"(?s)3 of 10 examples failed \(30.0%\).*value=7"):
        run_property(assert_below_seven, below=below, max_failure_rate=0.29)


def test_duplicates_count_once_and_rejected_examples_do_not_count():
    def check_value(value):
        assume(value != 3)
        assert value

    (result,) = run_property(check_value, st.integers().map(lambda n: n % 4), max_failure_rate=0.5)
    assert (result.failures, result.examples) == (1, 3)


def test_examples_drawn_inside_the_test_are_counted_and_shrunk():
    with pytest.raises(ad.CheckFailed, match="3 of 10"):
        run_property(
            lambda value: assert_below_seven(value.draw(DIGITS)), st.data(), max_failure_rate=0.1
        )


@pytest.mark.parametrize("error", [ad.AsrdiffError, KeyError])
def test_error_ends_the_run_at_any_failure_rate(error):
    calls = []

    def check_value(value):
        calls.append(value)
        if value == 4:
            raise error("broken")

    with pytest.raises(error):
        run_property(check_value, max_failure_rate=0.9)
    assert calls.index(4) == len(calls) - 1


def test_inconclusive_examples_neither_pass_nor_fail():
    inconclusive = ad.Result(verdict="inconclusive", reason="insufficient_data", message="")

    def make_check(limit):
        def check_value(value):
            if value < limit:
                raise ad.CheckFailed("inconclusive", inconclusive)

        return check_value

    assert run_property(make_check(5), max_failure_rate=0.5)[0].examples == 5
    for max_failure_rate in (0, 0.1):
        with pytest.raises(ad.CheckFailed, match="Had those failed"):
            run_property(make_check(2), max_failure_rate=max_failure_rate)
    with pytest.raises(ad.CheckFailed, match="Inconclusive: 6 of 10"):
        run_property(make_check(6), max_failure_rate=0.5)


def test_too_few_examples_never_pass():
    with pytest.raises(ad.CheckFailed, match="Inconclusive"):
        run_property(lambda value: None, max_examples=1, max_failure_rate=0.4)


def test_explicit_example_must_pass():
    with pytest.raises(AssertionError, match="assert 70 < 7"):
        run_property(
            example(value=70)(lambda value: assert_below_seven(value)), max_failure_rate=0.5
        )


def test_a_failure_replays_and_does_not_move_the_rate():
    database, calls = InMemoryExampleDatabase(), []

    def check_value(value):
        calls.append(value)
        assert_below_seven(value)

    for _ in range(2):
        with pytest.raises(ad.CheckFailed, match="3 of 10"):
            run_property(check_value, database=database, max_failure_rate=0.1)
    calls.clear()
    with pytest.raises(AssertionError):
        run_property(check_value, database=database)
    assert set(calls) == {7}


def test_pytest_fail_counts_towards_the_rate():
    def check_value(value):
        if value >= 7:
            pytest.fail("too large")

    assert run_property(check_value, max_failure_rate=0.3)[0].failures == 3


def test_reproduce_failure_runs_only_the_printed_example():
    with pytest.raises(AssertionError) as caught:
        run_property(assert_below_seven, print_blob=True)
    blob = re.search(r"b'(.+?)'", "".join(caught.value.__notes__))[1].encode()
    calls = []

    @hypothesis.reproduce_failure(hypothesis.__version__, blob)
    def check_value(value):
        calls.append(value)
        assert_below_seven(value)

    with pytest.raises(AssertionError):
        run_property(check_value)
    assert calls == [7]


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_exhausted_shrink_budget_reports_a_real_failure(budget):
    calls = []

    def check_value(value):
        calls.append(value)
        assert value < 1000

    with pytest.raises(AssertionError) as caught:
        run_property(check_value, st.integers(), max_shrink_calls=budget)
    first_failure = next(index for index, value in enumerate(calls) if value >= 1000)
    assert len(set(calls[first_failure:])) <= budget + 1
    assert calls[-1] >= 1000
    assert f"value={calls[-1]}," in "".join(caught.value.__notes__).replace("_", "")


@pytest.mark.parametrize(
    "options", [{"max_failure_rate": 1}, {"max_failure_rate": 40}, {"max_exampels": 3}]
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(ad.AsrdiffError, match=next(iter(options))):
        ad.speech_settings(**options)


def shrink_deletion(word, transcribe, tts, seed):
    """Return the reported text, and the number of model calls from the first failure on."""
    hypotheses, texts = [], []

    def transcribe_with_deletion(samples):
        hypotheses.append(transcribe(samples))
        return re.sub(rf"(?i)\b{word}\b", "", hypotheses[-1])

    asr = ad.load_asr(transcribe_with_deletion)

    def check_value(value):
        texts.append(value)
        assert asr(tts(value)) == transcribe_without_fault(value)

    def transcribe_without_fault(text):
        return transcribe(tts(text).audio.samples())

    with pytest.raises(AssertionError):
        run_property(hypothesis.seed(seed)(check_value), speech.sentences(), max_examples=400)
    first_failure = next(
        index for index, text in enumerate(hypotheses) if word in re.findall(r"\w+", text.lower())
    )
    return texts[-1], len(hypotheses) - first_failure


@pytest.mark.parametrize("word", ["my", "airport"])
@pytest.mark.parametrize("seed", range(5))
def test_deletion_shrinks_to_a_few_words(word, seed):
    text, calls = shrink_deletion(word, fakes.perfect, ad.load_tts(fakes.voice), seed)
    assert word in text.lower()
    assert len(text.split()) <= 5
    assert calls <= 40


@pytest.mark.models
def test_deletion_shrinks_with_a_real_model():
    text, calls = shrink_deletion("the", ad.load_asr("wav2vec"), ad.load_tts(), 0)
    assert "the" in text.lower().split()
    assert len(text.split()) <= 5
    assert calls <= 40
