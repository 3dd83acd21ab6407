import pytest

from pytest_asrdiff import score
from pytest_asrdiff.metrics import failures

LONG = "we walked along the river past the mill and over the old stone bridge into town"


@pytest.mark.parametrize(
    ("reference", "hypothesis", "kind"),
    [
        ("open the door", "...", failures.EMPTY_OUTPUT),
        ("", "Thank you.", failures.TEXT_ON_SILENCE),
        ("", "[BLANK_AUDIO]", None),
        ("open the door", "open the door the door the door", failures.REPETITION_LOOP),
        ("open the door", "open the door open the door open the door", failures.REPETITION_LOOP),
        ("no", "n" + "o" * 60, failures.REPETITION_LOOP),
        ("no no no no no he said", "no no no no no she sat on it now", None),
        ("it was very good", "it was very very good", None),
        ("open the door", "открой дверь", failures.WRONG_SCRIPT),
        ("打开电灯", "da kai dian deng", failures.WRONG_SCRIPT),
        ("東京です", "トウキョウデス", None),
        ("the cafe", "thé café noir", None),
        (LONG, "we walked the into town", failures.DELETION_RUN),
        (LONG, "we along river past mill over old bridge town", None),
    ],
)
def test_catastrophic_failure_kinds(reference, hypothesis, kind):
    assert failures.classify_failure(score(reference, hypothesis)) == kind
