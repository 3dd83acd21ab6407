"""SST-2 by the quick protocol: python benchmarks/speechglue.py GLUE_DIRECTORY [UPSTREAM ...].

Prints each upstream's scores, and how often `text` is above chance with shuffled labels.
"""

import sys
from dataclasses import replace

import numpy as np

import pytest_asrdiff as ad
from pytest_asrdiff.speechglue.heads import run_quick_protocol
from pytest_asrdiff.speechglue.probe import ALPHA, Probe, compare_with_chance, prepare_inputs

UPSTREAMS = ("text", "transcript", "encoder", "random", "fbank", "phoneme", "encoder:whisper")
SEED_COUNT = 60


def shuffle_labels(examples, rng):
    labels = rng.permutation([example.label for example in examples])
    return [replace(example, label=label) for example, label in zip(examples, labels, strict=True)]


def count_false_positives(probe: Probe) -> tuple[int, int]:
    """Return the counts with the training labels shuffled, and with all labels shuffled."""
    inputs, _ = prepare_inputs(probe.task, probe.upstream)
    train_count = all_count = 0
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        task = replace(probe.task, train=shuffle_labels(probe.task.train, rng))
        output = run_quick_protocol(task, probe.upstream.encoder, inputs, seed)
        train_count += compare_with_chance(task, output)[1] < ALPHA
        task = replace(task, test=shuffle_labels(task.test, rng))
        all_count += compare_with_chance(task, output)[1] < ALPHA
    return train_count, all_count


def main(directory: str, *upstreams: str) -> None:
    for upstream in upstreams or UPSTREAMS:
        probe = ad.measure_probe("sst2", ad.load_asr("wav2vec"), upstream=upstream, data=directory)
        print(probe.message, f"\nlayer {probe.figures.layer} of", np.round(probe.by_layer, 3))
        if upstream == "text":
            counts = count_false_positives(probe)
            print(f"above chance in {SEED_COUNT} shuffles (training, all): {counts}")


if __name__ == "__main__":
    main(*sys.argv[1:])
