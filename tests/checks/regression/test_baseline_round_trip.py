"""Whatever is recorded is read back as it was."""

import json
import tempfile
from pathlib import Path

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from pytest_asrdiff.datasets.baseline_file import (
    BaselineFile,
    BaselineUpdate,
    Entry,
    Prediction,
    ProbeKey,
    ProbeSection,
    Provenance,
    Section,
    read_baseline,
    update_baseline,
    write_baseline,
)

# What could be taken for the file's own syntax, for a merge conflict, or for the end of a line.
SPECIAL_STRINGS = [
    '"',
    "\\",
    "\n",
    "\r\n",
    "\0",
    "\x85",
    "\u2028",
    "\ufeff",
    "<<<<<<< ",
    "},",
    " ",
    "天",
]
texts = st.lists(st.sampled_from([*SPECIAL_STRINGS, "a", "😀"]), max_size=4).map("".join)
names = st.dictionaries(texts, texts, max_size=2)
models = st.builds(
    Provenance,
    spec=texts,
    fingerprint=st.none() | texts,
    identity=names,
    options=st.dictionaries(texts, texts | st.booleans() | st.floats(0, 1e3), max_size=2),
    language=texts,
    libraries=names,
    date=texts,
)
entries = st.lists(
    st.builds(
        Entry,
        id=st.sampled_from("ab") | texts,
        hypothesis=texts,
        reference=st.none() | texts,
        audio=st.none() | texts,
        voice=st.none() | texts,
        spectral_fingerprint=st.none() | st.lists(st.integers(-99, 99), max_size=3).map(tuple),
    ),
    max_size=5,
    unique_by=lambda entry: entry.key,
)
sections = st.builds(Section, st.lists(models, min_size=1, max_size=2), names, entries)
values = st.floats(allow_nan=False, allow_infinity=False)
probes = st.builds(
    ProbeSection,
    st.builds(ProbeKey, st.none() | texts, texts, texts, st.none() | texts),
    models,
    names,
    st.lists(
        st.builds(Prediction, texts, values, st.none() | values),
        max_size=3,
        unique_by=lambda p: p.id,
    ),
)
files = st.builds(
    BaselineFile,
    asrs=st.dictionaries(texts, sections, max_size=2),
    probes=st.lists(probes, max_size=1),
)
updates = st.lists(st.tuples(st.sampled_from("xy"), models, names, entries), max_size=3)
few_examples = settings(max_examples=40, deadline=None, database=None)


@seed(1)
@few_examples
@given(files)
def test_a_file_reads_back_equal_and_writes_back_the_same_bytes(file):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "asr.json")
        write_baseline(path, file)
        written = path.read_bytes()
        assert json.loads(written)["asrs"].keys() == file.asrs.keys()
        assert read_baseline(path) == file
        write_baseline(path, read_baseline(path))
        assert path.read_bytes() == written


@seed(2)
@few_examples
@given(updates, st.booleans())
def test_updates_lose_no_entry_and_repeating_one_changes_nothing(parts, only_new):
    expected = {}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "asr.json")
        for label, model, voices, utterances in parts:
            part = BaselineUpdate({label: Section([model], voices, utterances)})
            added = {(label, entry.key): entry.hypothesis for entry in utterances}
            expected = added | expected if only_new else expected | added
            update_baseline(path, [part], only_new=only_new)
            written = path.read_bytes()
            assert update_baseline(path, [part], only_new=only_new) == 0
            assert path.read_bytes() == written
            stored = read_baseline(path).asrs.items()
            assert {
                (asr, e.key): e.hypothesis for asr, s in stored for e in s.utterances
            } == expected


def test_a_file_without_probes_has_no_probes_key(tmp_path):
    write_baseline(tmp_path / "asr.json", BaselineFile())
    assert list(json.loads((tmp_path / "asr.json").read_text())) == ["format", "version", "asrs"]
