"""Seeded shuffling by hash: the same on every machine, and stable when keys are added."""

import hashlib
from collections.abc import Sequence


def shuffle_indices(keys: Sequence[str], seed: int) -> list[int]:
    """Return the indices of `keys`, shuffled."""
    ranks = [hashlib.blake2b(f"{seed}:{key}".encode(), digest_size=8).digest() for key in keys]
    return sorted(range(len(keys)), key=ranks.__getitem__)


def sample_indices(keys: Sequence[str], size: int | None, seed: int) -> Sequence[int]:
    """Return `size` sorted indices of `keys`. A larger sample contains every smaller one."""
    if size is None or size >= len(keys):
        return range(len(keys))
    return sorted(shuffle_indices(keys, seed)[:size])
