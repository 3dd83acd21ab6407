"""Locating a model's files, and deriving an identity that changes whenever they do."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pytest_asrdiff.backends.base import Description
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.datasets.hub import clamp_hub_timeout
from pytest_asrdiff.errors import BackendError, format_exception

type FileSelector = Callable[[Sequence[str]], Sequence[str]]
"""Selects the files to download from a repository's file names."""


class Component(NamedTuple):
    """A part of a checkpoint that a backend would silently not load."""

    name: str
    patterns: tuple[str, ...]
    fix: str
    unless: str = ""
    """A file whose presence means that the component is loaded."""


PEFT_ADAPTER = Component(
    "a LoRA or other PEFT adapter",
    ("adapter_config.json", "adapter_model.*"),
    "Save the result of merge_and_unload() to a new directory",
)
MMS_ADAPTERS = Component(
    "MMS language adapters",
    ("adapter.*.safetensors", "adapter.*.bin"),
    "Choose a model without language adapters",
)
NGRAM_DECODER = Component(
    "an n-gram language model decoder",
    # alphabet.json is pyctcdecode's, and the only trace of it in a partial hub download.
    (
        *("language_model/*", "*.arpa", "*.arpa.*", "*.kenlm", "*.klm"),
        *("*[0-9]gram*.bin", "*lm.bin", "*.binary", "alphabet.json"),
    ),
    "Copy the model without those files to test its greedy decoding",
)
ASR_COMPONENTS = (PEFT_ADAPTER, MMS_ADAPTERS, NGRAM_DECODER)
_HUB_TIMEOUT_SECONDS = 10
# transformers reads no deeper.
_NESTED_PATTERNS = ("*", "*/*")
# Trainers write these beside the weights. They are large, and no transcript depends on them.
_TRAINING_STATE = ("optimizer.*", "scheduler.*", "rng_state*", "events.out.*", "*.log", ".*")
_TRAINING_DIRECTORIES = ("checkpoint-*", "global_step*", "runs", "logs", "wandb", "__*", ".*")


class Weights:
    """A model's files. This base class is for a hub snapshot that is already downloaded."""

    download_bytes = 0
    names: Sequence[str] = ()
    """The relative paths of its files, downloaded or not."""
    local_files: Mapping[str, Path] = {}

    def __init__(self, directory: Path, identity: str) -> None:
        self._directory = directory
        self.identity = self.title = identity

    def fetch(self) -> Path:
        """Download any missing files, and return the model's directory."""
        return self._directory

    def fetch_file(self, name: str) -> Path:
        """Return one file, downloading it if needed. Raise FileNotFoundError if there is none."""
        if not (path := self._directory / name).is_file():
            raise FileNotFoundError(path)
        return path

    def check_unchanged(self) -> None:
        """Raise if the files no longer match `identity`. A commit's files are immutable."""

    def build_description(self, title: str, identity: Mapping[str, str]) -> Description:
        return Description(title, identity, self.download_bytes, files=self.local_files)


class LocalWeights(Weights):
    """Identified by content, since a copy can preserve a file's size and mtime."""

    def __init__(self, directory: Path, *patterns: str) -> None:
        self.names = [
            name
            for name in _list_files(directory, patterns)
            if not any(map(PurePosixPath(name).match, _TRAINING_STATE))
        ]
        self.local_files = {name: directory / name for name in self.names}
        self._file_stats = self._stat_files()
        digest = hashlib.sha256()
        for name, path in self.local_files.items():
            with path.open("rb") as file:
                digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        super().__init__(directory, f"sha256:{digest.hexdigest()}")
        self.title = f"{directory} @ {digest.hexdigest()[:8]}"

    def check_unchanged(self) -> None:
        if self._stat_files() != self._file_stats:
            raise BackendError(
                f"the files in {self._directory} changed while in use. "
                "Load the model again once they are written."
            )

    def _stat_files(self) -> list[tuple[int, ...]]:
        stats = (path.stat() for path in self.local_files.values() if path.exists())
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


class HubWeights(Weights):
    """Identified by commit. Every run queries the hub, since a branch may have moved."""

    def __init__(
        self,
        repository: str,
        revision: str | None,
        required_files: str | Sequence[str],
        select_files: FileSelector,
        unsupported: Sequence[Component] = (),
    ) -> None:
        """The repository must have one of `required_files`."""
        from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

        self._repository, self._revision = repository, revision
        self._required_files = _as_list(required_files)
        self._missing_files: list[str] = []
        self._is_offline = False
        note, file_timeout = "", clamp_hub_timeout()
        try:
            info = HfApi().model_info(repository, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
        except Exception as error:
            snapshot, self._is_offline = self._find_offline_snapshot(error), True
            self.names = _list_files(snapshot, _NESTED_PATTERNS)
            _reject_components(repository, self.names, unsupported)
            commit, note = snapshot.name, " (as last downloaded: the hub can't be reached)"
        else:
            commit = str(info.sha)
            self.names = _exclude_training_directories(
                file.rfilename for file in info.siblings or ()
            )
            _reject_components(repository, self.names, unsupported)
            if not set(self._required_files) & set(self.names):
                raise BackendError(
                    f"{repository} on the Hugging Face hub has no "
                    f"{' or '.join(self._required_files)}. Check the name."
                )
            for name in select_files(self.names):
                if not isinstance(try_to_load_from_cache(repository, name, revision=commit), str):
                    self._missing_files.append(name)
                    url = hf_hub_url(repository, name, revision=commit)
                    with self._explain_denied_access():
                        metadata = get_hf_file_metadata(url, timeout=file_timeout)
                    self.download_bytes += metadata.size or 0
        self._commit = commit
        self.identity = f"{repository}@{commit}"
        self.title = f"{repository} @ {commit[:8]}{note}"

    def fetch(self) -> Path:
        names = [next(filter(self.names.__contains__, self._required_files)), *self._missing_files]
        # A download goes by branch, not by commit, so that the branch resolves offline next time.
        download = bool(self._missing_files)
        snapshot = self._get_snapshot(self._revision if download else self._commit, names, download)
        if snapshot.name != self._commit or not all((snapshot / name).is_file() for name in names):
            raise BackendError(
                f"{self._repository} changed on the hub, or its download was interrupted. "
                "Run again."
            )
        self._missing_files = []
        return snapshot

    def fetch_file(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if name not in self.names and not self._is_offline:
            raise FileNotFoundError(f"{self.identity}/{name}")
        try:
            with self._explain_denied_access():
                return Path(hf_hub_download(self._repository, name, revision=self._commit))
        except OSError as error:
            raise BackendError(
                f"{name} of {self._repository} is not downloaded, and the download failed "
                f"({format_exception(error)}). Connect to the network, and run again."
            ) from error

    def _get_snapshot(self, revision: str | None, names: list[str], download: bool) -> Path:
        from huggingface_hub import snapshot_download

        with self._explain_denied_access():
            directory = snapshot_download(
                self._repository,
                revision=revision,
                allow_patterns=[glob.escape(name) for name in names],
                local_files_only=not download,
            )
        return Path(directory)

    @contextmanager
    def _explain_denied_access(self) -> Iterator[None]:
        """A gated repository lists its files to anyone, and denies only the requests for them."""
        try:
            yield
        except Exception as error:
            if (status := _get_http_status(error)) not in (401, 403):
                raise
            raise BackendError(
                f"{self._repository} is gated (HTTP {status}). Accept its terms at "
                f"https://huggingface.co/{self._repository}, then run `hf auth login` or set "
                "HF_TOKEN, with a token that can read gated models."
            ) from error

    def _find_offline_snapshot(self, error: Exception) -> Path:
        if (status := _get_http_status(error)) in (401, 403, 404):
            revision = f" at revision {self._revision!r}" if self._revision else ""
            raise BackendError(
                f"{self._repository} is not a directory, and the Hugging Face hub has no such "
                f"model{revision} that you can read (HTTP {status}). Check the name, or run "
                "`hf auth login`."
            ) from error
        with suppress(FileNotFoundError):
            snapshot = self._get_snapshot(self._revision, self._required_files, download=False)
            if any((snapshot / name).is_file() for name in self._required_files):
                return snapshot
        raise BackendError(
            f"{self._repository} is not downloaded, and the Hugging Face hub can't be reached "
            f"({format_exception(error)}). Connect to the network once, or give a local copy."
        ) from error


def locate_weights(
    spec: Spec,
    revision: str | None,
    required_files: str | Sequence[str],
    select_files: FileSelector,
    unsupported: Sequence[Component],
    *,
    subdirectories: bool = False,
) -> Weights:
    """Find the directory or hub model that `spec` names, which must have one of `required_files`.

    With `subdirectories`, a directory's identity also covers those directly below it.
    """
    path, required_files = spec.path, _as_list(required_files)
    if path.is_dir():
        _reject_components(str(path), _list_files(path, _NESTED_PATTERNS), unsupported)
        if not any((path / name).is_file() for name in required_files):
            raise BackendError(
                f"{path} has no {' or '.join(required_files)}. Give a saved model's directory."
            )
        if revision is not None:
            raise BackendError(f"a directory has no revision {revision!r}. Remove that option.")
        return LocalWeights(path, *(_NESTED_PATTERNS if subdirectories else ["*"]))
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", spec.target):
        raise BackendError(f"{path} is not a directory. Give a model's directory, or a hub id.")
    return HubWeights(spec.target, revision, required_files, select_files, unsupported)


def locate_pinned_weights(repository: str, names: Sequence[str]) -> Weights:
    """Find a model that is not under test: any downloaded commit will do, and needs no network."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # `snapshot_download` finds only the branch's last commit, which moves when another Piper voice
    # is downloaded. That would change this voice's identity, which baselines store.
    snapshots = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    for snapshot in sorted(snapshots.glob("*")):
        if all((snapshot / name).is_file() for name in names):
            return Weights(snapshot, f"{repository}@{snapshot.name}")
    return HubWeights(repository, None, names[0], lambda _: names)


def _reject_components(source: str, names: Sequence[str], components: Sequence[Component]) -> None:
    """`names` are the relative paths of the files in `source`, a directory or a hub id."""
    paths = [PurePosixPath(name) for name in sorted(names) if name.count("/") <= 1]
    for component in components:
        matches = [str(path) for path in paths if any(map(path.match, component.patterns))]
        if matches and component.unless not in names:
            raise BackendError(
                f"{source} has {component.name} ({', '.join(matches[:3])}), which would not be "
                f"loaded, so a different model would be tested. {component.fix}, or wrap the "
                "complete model with py:MODULE:NAME."
            )


def _list_files(directory: Path, patterns: Sequence[str]) -> list[str]:
    paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
    return _exclude_training_directories(
        path.relative_to(directory).as_posix() for path in paths if path.is_file()
    )


def _exclude_training_directories(names: Iterable[str]) -> list[str]:
    patterns = [f"{directory}/*" for directory in _TRAINING_DIRECTORIES]
    return [name for name in names if not any(fnmatch(name, pattern) for pattern in patterns)]


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _get_http_status(error: BaseException | None) -> int | None:
    """The hub's client wraps some HTTP errors in others."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or _get_http_status(error.__cause__)
