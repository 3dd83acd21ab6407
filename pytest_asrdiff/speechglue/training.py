"""The full protocol's head, and training that resumes exactly from a checkpoint."""

import time
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from pytest_asrdiff.errors import BackendError
from pytest_asrdiff.runtime.cache import Cache
from pytest_asrdiff.speechglue.upstreams import Encoder, EncoderInput
from pytest_asrdiff.stats.jackknife import Floats

_HIDDEN_SIZE, _DROPOUT, _LEARNING_RATE, _BATCH_SIZE = 256, 0.1, 1e-4, 32
_CHECKPOINT_INTERVAL_SECONDS = 60
_FRAME_CACHE_BYTES = 1 << 30


class Head(nn.Module):
    def __init__(self, layer_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        self.layer_logits = nn.Parameter(torch.zeros(layer_count))
        self.projection = nn.Linear(input_size, _HIDDEN_SIZE)
        self.output = nn.Linear(_HIDDEN_SIZE, output_size)

    def forward(self, layers: Tensor, dropout_rng: torch.Generator | None = None) -> Tensor:
        frames = torch.tensordot(self.layer_logits.softmax(0), layers, 1)
        frames = torch.tanh(self.projection(frames))
        if dropout_rng is not None:
            mask = torch.rand(frames.shape, generator=dropout_rng, device=frames.device) >= _DROPOUT
            frames = frames * mask / (1 - _DROPOUT)
        return self.output(frames.mean(0))  # type: ignore[no-any-return]


class Trainer:
    def __init__(
        self,
        encoder: Encoder,
        examples: Sequence[EncoderInput],
        labels: Floats,
        class_count: int,
        device: str,
        seed: int,
    ) -> None:
        """`labels` are those of the leading `examples`. A `class_count` of 0 means regression."""
        self._encoder, self._examples, self._labels = encoder, examples, labels
        self._is_classifier, self._device, self._seed = class_count > 0, device, seed
        self._progress = encoder.session.progress
        self._frame_cache: dict[int, Tensor] = {}
        self._free_cache_bytes = _FRAME_CACHE_BYTES
        self._get_epoch_order = lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(labels)).tolist()
        )
        layer_count, _, input_size = self._get_frames(0).shape
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._head = Head(layer_count, input_size, class_count or 1).to(device)
        self._optimizer = torch.optim.Adam(self._head.parameters(), _LEARNING_RATE)

    @property
    def layer_weights(self) -> list[float]:
        return self._head.layer_logits.softmax(0).tolist()

    def train_head(self, steps: int, cache: Cache, key: str) -> None:
        first_step = self._restore_checkpoint(cache.read(key), steps)
        checkpoint, save_time = None, time.monotonic()
        counter = self._progress.show_count("Training the probe", steps - first_step, "steps")
        try:
            with counter as advance:
                for step in range(first_step, steps):
                    self._run_step(step)
                    # Copied between steps, because Ctrl-C may interrupt one halfway.
                    checkpoint = self._create_checkpoint(step + 1)
                    if time.monotonic() - save_time > _CHECKPOINT_INTERVAL_SECONDS:
                        cache.write(key, safetensors.torch.save(checkpoint))
                        save_time = time.monotonic()
                    advance()
        finally:
            if checkpoint is not None:
                cache.write(key, safetensors.torch.save(checkpoint))

    @torch.no_grad()
    def predict_labels(self) -> list[float]:
        """Return a prediction for each example that has no label."""
        indices, predictions = range(len(self._labels), len(self._examples)), []
        with self._progress.show_count("Testing the probe", len(indices)) as advance:
            for index in indices:
                output = self._head(self._get_frames(index))
                if not output.isfinite().all():
                    raise BackendError('The probe\'s head returned NaN. Set dtype = "float32".')
                predictions.append(float(output.argmax() if self._is_classifier else output))
                advance()
        return predictions

    def _run_step(self, step: int) -> None:
        dropout_rng = torch.Generator(self._device).manual_seed(hash((self._seed, step)) % 2**63)
        self._optimizer.zero_grad()
        # One example at a time, because padding changes the output of some encoders.
        for position in range(step * _BATCH_SIZE, (step + 1) * _BATCH_SIZE):
            epoch, offset = divmod(position, len(self._labels))
            index = self._get_epoch_order(epoch)[offset]
            output = self._head(self._get_frames(index), dropout_rng)
            label = float(self._labels[index])
            if self._is_classifier:
                loss = -output.log_softmax(0)[int(label)]
            else:
                loss = (output[0] - label) ** 2
            (loss / _BATCH_SIZE).backward()
        self._optimizer.step()

    def _get_frames(self, index: int) -> Tensor:
        if index in self._frame_cache:
            return self._frame_cache[index]
        layers = self._encoder.encode_frames(self._examples[index])
        frames = torch.from_numpy(layers).to(self._device)
        if frames.nbytes <= self._free_cache_bytes:
            self._frame_cache[index] = frames
            self._free_cache_bytes -= frames.nbytes
        return frames

    def _create_checkpoint(self, step_count: int) -> dict[str, Tensor]:
        tensors = {"step_count": torch.tensor(step_count)}
        for name, parameter in self._head.named_parameters():
            state = {"value": parameter, **self._optimizer.state[parameter]}
            tensors |= {f"{name}/{key}": tensor.detach().clone() for key, tensor in state.items()}
        return tensors

    def _restore_checkpoint(self, checkpoint: bytes | None, max_steps: int) -> int:
        """Return the number of completed steps. A checkpoint past `max_steps` is ignored."""
        tensors = safetensors.torch.load(checkpoint) if checkpoint else {}
        if not tensors or int(tensors["step_count"]) > max_steps:
            return 0
        states = {}
        for index, (name, parameter) in enumerate(self._head.named_parameters()):
            state = {k.partition("/")[2]: v for k, v in tensors.items() if k.startswith(f"{name}/")}
            parameter.data.copy_(state.pop("value"))
            states[index] = state
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": states})
        return int(tensors["step_count"])
