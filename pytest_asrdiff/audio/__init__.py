"""Audio decoding, and the signal processing behind `pytest_asrdiff.perturb`."""
