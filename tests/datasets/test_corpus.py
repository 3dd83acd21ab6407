import pytest

from pytest_asrdiff.datasets.corpus import BUILT_IN_CORPUS_PATH, read_sentences
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.metrics.phonemes import get_phonemes
from pytest_asrdiff.metrics.scoring import Scorer

EXPECTED_SENTENCES = ["Open the café.", "Close it."]


@pytest.mark.parametrize(
    "content",
    [
        "Open the café.\nClose it.\n",
        "\ufeffOpen the café.\r\nClose it.",
        "Open the café.\rClose it.\r",
        "\n  Open\tthe\u00a0cafe\u0301. \n\n\nClose it.\nClose it.\n\x1a",
    ],
)
def test_line_endings_and_white_space_are_normalized(tmp_path, content):
    (tmp_path / "c.txt").write_bytes(content.encode())
    assert read_sentences(tmp_path / "c.txt") == EXPECTED_SENTENCES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", "ok\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("c.txt", "ok".encode("utf-16"), "not UTF-8"),
        ("c.txt", "ok".encode("utf-16-le"), "UTF-16"),
        ("c.txt", b"ok\n---", "line 2: .* has no words"),
        ("c.txt", b"\x1b[32mok\x1b[0m", "escape codes"),
        ("c.txt", b"word " * 1000, "4,999 characters .* 2,000"),
        ("c.csv", b"id,text\n1,ok", "Use a .txt"),
    ],
)
def test_invalid_corpus_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_sentences(tmp_path / name)


def test_the_default_sample_covers_all_39_phonemes(make_session):
    words = {word for text in make_session().corpus for word in Scorer().tokenize(text)}
    assert len({phoneme for word in words for phoneme in get_phonemes(word) or ()}) == 39
    assert len(read_sentences(BUILT_IN_CORPUS_PATH)) >= 300
