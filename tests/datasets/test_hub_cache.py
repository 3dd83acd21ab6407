"""Cached hub data sets, while the hub is unreachable."""

import datasets
import pyarrow
import pytest
from huggingface_hub import HfApi
from pyarrow import parquet

from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import read_recordings
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.speechglue.task_readers import load_task

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def populate_cache(tmp_path, monkeypatch):
    """Write Team/MyCalls to the `datasets` cache, and make every hub request fail."""

    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no network")

    cache = tmp_path / "cache"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for method in ("dataset_info", "hf_hub_download"):
        monkeypatch.setattr(HfApi, method, raise_connection_error)

    def populate_cache(**splits):
        (source := tmp_path / "my_calls").mkdir()
        for split, rows in splits.items():
            parquet.write_table(pyarrow.Table.from_pylist(rows), source / f"{split}.parquet")
        datasets.load_dataset(str(source))
        (revision_directory,) = cache.glob("my_calls/*/*/*/")
        revision_directory.rename(revision_directory.with_name(COMMIT))
        (cache / "my_calls").rename(cache / "Team___my_calls")

    return populate_cache


@pytest.mark.parametrize("source", ["hf:Team/MyCalls", "Team/MyCalls"])
def test_cached_copy_must_match_the_revision(populate_cache, tmp_path, source):
    def read_source(**options):
        return read_recordings(
            source, DataOptions(base_directory=tmp_path, needs_audio=False, **options)
        )

    populate_cache(test=[{"id": "a", "text": "hello"}])
    assert [utterance.text for utterance in read_source()] == ["hello"]
    assert read_source(revision="c0ffee").name == "Team/MyCalls:test"
    with pytest.raises(DataError, match=f"revision=v2 .* copy is {COMMIT}"):
        read_source(revision="v2")


def test_cached_speechglue_task_is_read(populate_cache, tmp_path):
    def make_reviews(*subjects):
        return [
            {"sentence": f"a {opinion} {subject}", "label": label}
            for subject in subjects
            for label, opinion in enumerate(["dull", "fine"])
        ]

    populate_cache(
        train=make_reviews("film", "book", "play"), validation=make_reviews("song", "tale")
    )
    task = load_task("sst2", "hf:Team/MyCalls", base_directory=tmp_path, train=6, test=4, seed=0)
    assert (len(task.train), len(task.test)) == (6, 4)
