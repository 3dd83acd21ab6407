"""Digests of the user's code that a backend runs."""

import ast
import hashlib
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType

_PLUGIN_PACKAGE = __name__.partition(".")[0]
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".ts", ".pl", ".rb")
_TEST_FILE_PATTERNS = ("test_*.py", "*_test.py", "conftest.py")


class LoadedSources:
    """The project's source files that this process has loaded, for a backend that runs in it.

    An import of a module that is loaded already leaves no trace, so every project module counts,
    except the test modules that were loaded before the backend.
    """

    def __init__(self) -> None:
        self._test_paths: set[str] = set()
        self._imported_paths: set[str] = set()
        self._digests: dict[str, str] = {}
        self._module_count = 0

    @contextmanager
    def track_loading(self) -> Iterator[None]:
        previous_paths = _list_loaded_paths(excluded=set())
        self._test_paths = {
            path for path in previous_paths if any(map(Path(path).match, _TEST_FILE_PATTERNS))
        }
        yield
        self._imported_paths = self.get_digests().keys() - previous_paths

    def get_digests(self) -> dict[str, str]:
        """Return a digest for each path. A file is hashed once: a later edit is not what runs."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            new_paths = _list_loaded_paths(self._test_paths) - self._digests.keys()
            self._digests = self._digests | {path: _hash_file(path) for path in new_paths}
        return self._digests

    def matches_digests(self, digests: Mapping[str, str]) -> bool:
        """Whether the files of `digests` are unchanged, and loading imported no others."""
        loaded = self.get_digests()
        return self._imported_paths <= digests.keys() and all(
            (loaded.get(path) or _hash_file(path)) == digest for path, digest in digests.items()
        )


def compute_module_digest(module_name: str, project_directory: Path) -> str:
    """Hash a module and its transitive imports, without importing it.

    Imports are resolved in `project_directory` and beside the module's top-level package, and not
    on `sys.path`, which depends on what the process has imported so far.
    """
    root_package = module_name.partition(".")[0]
    search_path = [str(project_directory), *_find_import_directories(root_package)]
    sources: dict[str, bytes] = {}
    pending, visited = [module_name], {"", "__main__", _PLUGIN_PACKAGE}
    while pending:
        name = pending.pop()
        if name in visited or name.startswith(f"{_PLUGIN_PACKAGE}."):
            continue
        visited.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        spec = _find_module(name, root_package, search_path)
        path = Path(spec.origin) if spec and spec.has_location and spec.origin else None
        if not (spec and path and path.is_file()):
            continue
        if name.partition(".")[0] == root_package or not is_library_path(str(path)):
            source = path.read_bytes()
            if tree := _parse_source(source):
                package = parent if spec.submodule_search_locations is None else name
                pending += _list_imports(tree, package)
                source = ast.dump(tree).encode()  # Comments and formatting change no transcript.
            sources[name] = source
    return _hash_sources(source for _, source in sorted(sources.items()))


def compute_script_digest(paths: Iterable[Path]) -> str:
    """Hash those of `paths` that are scripts."""
    return _hash_sources(path.read_bytes() for path in paths if _is_script(path))


def is_library_path(path: str) -> bool:
    return path.startswith(_get_library_directories())


@cache
def _get_library_directories() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def _list_loaded_paths(excluded: set[str]) -> set[str]:
    paths = set()
    pending: list[object] = [
        module
        for name, module in sys.modules.copy().items()
        if name not in ("__main__", "__mp_main__")
    ]
    while pending:
        value = pending.pop()
        # Neither `isinstance` nor `getattr`, which would make a lazy module or proxy load.
        if type(value) is FunctionType:
            namespace = value.__globals__
        elif issubclass(type(value), ModuleType):
            namespace = object.__getattribute__(value, "__dict__")
        else:
            continue
        path = namespace.get("__file__")
        if not isinstance(path, str) or path in paths or path in excluded or is_library_path(path):
            continue
        if (
            str(namespace.get("__name__")).partition(".")[0] != _PLUGIN_PACKAGE
            and Path(path).is_file()
        ):
            paths.add(path)
            # A module that is loaded from a file path need not be in `sys.modules`.
            pending += list(namespace.values())
    return paths


def _hash_file(path: str) -> str:
    try:
        source = Path(path).read_bytes()
    except OSError:
        return ""
    tree = _parse_source(source)
    return _hash_sources([ast.dump(tree).encode() if tree else source])


def _find_import_directories(package: str) -> list[str]:
    """Return the directories that hold the top-level module or package `package`."""
    spec = _find_module(package, package, [])
    paths = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [str(Path(path).parent) for path in paths if path]


def _find_module(name: str, root_package: str, search_path: list[str]) -> ModuleSpec | None:
    parent_name, _, child_name = name.rpartition(".")
    if name == root_package:
        with suppress(ImportError, ValueError):
            return find_spec(name)
        return None
    if not parent_name:
        return PathFinder.find_spec(name, search_path)
    # `find_spec` would import the parent package, and with it the model's libraries.
    parent = _find_module(parent_name, root_package, search_path)
    locations = parent and parent.submodule_search_locations
    return PathFinder.find_spec(child_name, list(locations)) if locations else None


def _parse_source(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError, ValueError:  # An extension module, or an error that importing reports.
        return None


def _list_imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _is_script(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix in _SCRIPT_SUFFIXES or file.read(2) == b"#!"
    return False


def _hash_sources(sources: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        # Git may check the same file out with either line ending.
        digest.update(hashlib.sha256(source.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:16]
