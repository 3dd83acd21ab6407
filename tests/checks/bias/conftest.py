import csv

import pytest

import pytest_asrdiff as ad

WORDS = ["red", "green", "blue", "black", "white", "brown", "pink", "grey", "gold", "cream"]


@pytest.fixture
def make_dataset(tmp_path):
    """A factory of an ASR and its recordings, from rows of (deletions in ten words, cells).

    The column `old` has the baseline's hypotheses, with `old_errors` deletions.
    """

    def write_dataset(rows, name="data.csv"):
        records = [
            {
                "text": " ".join(WORDS),
                "new": " ".join(WORDS[errors:]),
                "old": " ".join(WORDS[cells.get("old_errors", 0) :]),
                **cells,
            }
            for errors, cells in rows
        ]
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
        return ad.load_asr("column:new"), ad.load_recordings(tmp_path / name)

    return write_dataset


@pytest.fixture
def artie_path(shared):
    return shared / "transcripts" / "artie.csv"
