import wave

import numpy as np
import pytest

import pytest_asrdiff as ad


@pytest.fixture
def write_wav(tmp_path):
    def write_wav(name, *channels):
        with wave.open(str(tmp_path / name), "wb") as file:
            file.setparams((len(channels), 2, 16_000, 0, "NONE", ""))
            file.writeframes(np.rint(np.stack(channels, axis=1) * 32_768).astype("<i2").tobytes())

    return write_wav


@pytest.fixture
def load_manifest(tmp_path):
    def load_manifest(*lines, **options):
        (tmp_path / "manifest.csv").write_text("\n".join(lines))
        return ad.load_recordings(tmp_path / "manifest.csv", **options)

    return load_manifest


@pytest.fixture
def real_utterances(shared):
    return ad.load_recordings(shared / "librispeech", limit=2)
