"""The two protocols that train a head on an encoder's features and predict the test labels.

Both take `inputs` with a column per text of an example, and the training rows before the test rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from pytest_asrdiff.audio.noise import generate_background
from pytest_asrdiff.audio.perturbation import JoinedAudio
from pytest_asrdiff.backends.base import get_library_versions
from pytest_asrdiff.backends.hardware import resolve_device
from pytest_asrdiff.checks.evaluation import assign_indices
from pytest_asrdiff.errors import DataError
from pytest_asrdiff.runtime.cache import compute_cache_key
from pytest_asrdiff.speechglue.tasks import Task
from pytest_asrdiff.speechglue.upstreams import Encoder, EncoderInput, hash_input
from pytest_asrdiff.stats.jackknife import Floats, Integers
from pytest_asrdiff.types import Audio

_FOLD_COUNT = 5
_PERMUTATION_COUNT = 399
# In multiples of the number of features, which is the mean squared norm of a standardized row.
_RIDGE_PENALTIES = 10.0 ** np.arange(-3, 2.1, 0.5)
# Increment this whenever a change to training.py could alter a prediction or a checkpoint's keys.
_TRAINING_VERSION = 2
_PAIR_SEPARATOR = generate_background("white", 0.05)


class HeadOutput(NamedTuple):
    """Each array has one prediction per test example."""

    predictions: Floats
    layer: int | None = None
    layer_predictions: Sequence[Floats] = ()
    null_predictions: Sequence[Floats] = ()
    """From the same head, trained on permuted labels."""
    layer_weights: Sequence[float] = ()


class Ridge:
    """Ridge regression on standardized features. One decomposition serves every fit."""

    def __init__(self, features: Floats) -> None:
        self._mean, deviation = features.mean(axis=0), features.std(axis=0)
        self._scale = np.where(deviation > 1e-9, deviation, np.inf) * features.shape[1] ** 0.5
        rows = (features - self._mean) / self._scale
        # Decompose the smaller of the two Gram matrices.
        if len(rows) < rows.shape[1]:
            self._eigenvalues, self._left = np.linalg.eigh(rows @ rows.T)
            self._right = rows.T @ self._left
        else:
            self._eigenvalues, self._right = np.linalg.eigh(rows.T @ rows)
            self._left = rows @ self._right

    def predict_centered(self, features: Floats, targets: Floats, penalties: Floats) -> Floats:
        """Return predictions minus the mean of `targets`, shaped (penalties, rows, targets)."""
        projected = (features - self._mean) / self._scale @ self._right
        weights = self._left.T @ (targets - targets.mean(axis=0))
        shrunk = weights / (self._eigenvalues + penalties[:, None])[:, :, None]
        return np.asarray(projected @ shrunk)


def run_quick_protocol(
    task: Task, encoder: Encoder, inputs: Sequence[Sequence[EncoderInput]], seed: int
) -> HeadOutput:
    """Fit a ridge head on time-pooled features. Cross-validation selects its layer and penalty."""
    train_size, labels = len(task.train), task.train_labels
    clusters = assign_indices(example.cluster for example in task.train)
    if clusters.max() < 1:
        raise DataError(
            f"{task.name}: the training sample is a single cluster, so it can't be "
            "cross-validated. Increase `train`."
        )
    rng = np.random.default_rng(seed)
    # A cluster stays in one fold, or one half of a minimal pair would leak the other's label.
    # The sample's labels alternate, so without the permutation they would align with the folds.
    folds = rng.permutation(clusters.max() + 1)[clusters] % _FOLD_COUNT
    targets = np.eye(len(task.classes))[labels.astype(int)] if task.classes else labels[:, None]
    # Matthews correlation does not reward predicting the majority class.
    prior = 0 if task.metrics[0] == "matthews" else targets.mean(axis=0)
    pooled = [encoder.encode_pooled(column) for column in inputs]
    layer_count = pooled[0].shape[1]
    # None is the mean of all layers.
    layers: list[int | None] = [*range(layer_count), None] if layer_count > 1 else [0]

    def get_features(layer: int | None) -> Floats:
        parts = [column.mean(axis=1) if layer is None else column[:, layer] for column in pooled]
        if len(parts) == 2:  # A linear head can't compare two texts without these terms.
            parts += [np.abs(parts[0] - parts[1]), parts[0] * parts[1]]
        return np.concatenate(parts, axis=1).astype(float)

    errors = {
        layer: _cross_validate(get_features(layer)[:train_size], targets, folds) for layer in layers
    }

    def fit_and_predict(layer: int | None, target_sets: Sequence[Floats]) -> list[Floats]:
        train, test = np.split(get_features(layer), [train_size])
        penalty = _RIDGE_PENALTIES[[errors[layer].argmin()]]
        (centered,) = Ridge(train).predict_centered(test, np.hstack(target_sets), penalty)
        outputs = (part + prior for part in np.hsplit(centered, len(target_sets)))
        return [output.argmax(axis=1) * 1.0 if task.classes else output[:, 0] for output in outputs]

    best_layer = min(layers, key=lambda layer: errors[layer].min())
    permutations = [rng.permutation(targets) for _ in range(_PERMUTATION_COUNT)]
    predictions, *null_predictions = fit_and_predict(best_layer, [targets, *permutations])
    layer_predictions = [fit_and_predict(layer, [targets])[0] for layer in range(layer_count)]
    return HeadOutput(predictions, best_layer, layer_predictions, null_predictions)


def _cross_validate(features: Floats, targets: Floats, folds: Integers) -> Floats:
    """Return the held-out squared error at each of `_RIDGE_PENALTIES`."""
    errors = np.zeros(len(_RIDGE_PENALTIES))
    for fold in np.unique(folds):
        train, test = folds != fold, folds == fold
        ridge = Ridge(features[train])
        centered = ridge.predict_centered(features[test], targets[train], _RIDGE_PENALTIES)
        errors += ((centered + targets[train].mean(axis=0) - targets[test]) ** 2).sum(axis=(1, 2))
    return errors


def run_full_protocol(
    task: Task, encoder: Encoder, inputs: Sequence[Sequence[EncoderInput]], seed: int, steps: int
) -> HeadOutput:
    """Train SpeechGLUE's head on every frame by gradient descent, or read its cached output."""
    session, train_size, labels = encoder.session, len(task.train), task.train_labels
    examples = [_join_inputs(parts) for parts in zip(*inputs, strict=True)]
    digests = list(map(hash_input, examples))
    device = resolve_device(session.settings.device)
    # `steps` is not in this key, so that a longer run resumes from a shorter one.
    checkpoint_key = compute_cache_key(
        [encoder.description.identity, get_library_versions("torch"), device.partition(":")[0]],
        [_TRAINING_VERSION, seed, digests[:train_size], labels.tolist(), len(task.classes)],
    )
    output_cache = session.get_cache("probes", ".json", persistent=True)
    output_key = compute_cache_key(checkpoint_key, steps, digests[train_size:])
    if (encoded := output_cache.read(output_key)) is None:
        from pytest_asrdiff.speechglue.training import Trainer  # torch is slow to import.

        trainer = Trainer(encoder, examples, labels, len(task.classes), device, seed)
        checkpoints = session.get_cache("heads", ".safetensors", persistent=True)
        trainer.train_head(steps, checkpoints, checkpoint_key)
        encoded = msgspec.json.encode([trainer.predict_labels(), trainer.layer_weights])
        output_cache.write(output_key, encoded)
    predictions, layer_weights = msgspec.json.decode(encoded)
    return HeadOutput(np.array(predictions, float), layer_weights=layer_weights)


def _join_inputs(parts: Sequence[EncoderInput]) -> EncoderInput:
    if audios := [part for part in parts if isinstance(part, Audio)]:
        return JoinedAudio(audios, _PAIR_SEPARATOR) if len(audios) > 1 else audios[0]
    return tuple(text for part in parts if isinstance(part, tuple) for text in part)
