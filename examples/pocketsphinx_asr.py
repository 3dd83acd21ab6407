"""Any engine can be tested through `py:`. This one wraps CMU's pocketsphinx.

Run with: pip install pocketsphinx; pytest --asr=sphinx=py:examples.pocketsphinx_asr:transcribe
"""

import numpy as np
import numpy.typing as npt
from pocketsphinx import Decoder


def transcribe(samples: npt.NDArray[np.float32]) -> str:
    """Take 16 kHz mono samples from -1 to 1, and return the English words in them."""
    # A decoder adapts to earlier audio, so a shared one would make utterance order matter.
    decoder = Decoder(samprate=16_000, loglevel="FATAL")
    pcm = np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int16)
    decoder.start_utt()
    decoder.process_raw(pcm.tobytes(), full_utt=True)
    decoder.end_utt()
    hypothesis = decoder.hyp()
    return hypothesis.hypstr if hypothesis else ""
