import pytest

import pytest_asrdiff as ad
from pytest_asrdiff.datasets.manifest import DataOptions
from pytest_asrdiff.datasets.recordings import read_recordings


@pytest.fixture(scope="module")
def artie(shared):
    return read_recordings(shared / "transcripts" / "artie.csv", DataOptions(needs_audio=False))


@pytest.fixture(scope="module")
def librispeech(shared):
    path = shared / "transcripts" / "librispeech-test-clean.csv"
    return read_recordings(path, DataOptions(needs_audio=False))


@pytest.fixture(scope="module")
def transcripts(transcripts_path):
    return list(read_recordings(transcripts_path, DataOptions(needs_audio=False)))


@pytest.fixture
def gate(make_session):
    def gate_columns(data, baseline, candidate, *, normalizer="default", seed=0, **options):
        session = make_session(normalizer=normalizer, seed=seed)
        asrs = [session.load_asr(f"column:{name}") for name in (baseline, candidate)]
        return ad.measure_regression(asrs[1], data, baseline=asrs[0], **options)

    return gate_columns
