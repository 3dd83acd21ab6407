"""The grammar that names a backend: `[label=]kind[:target]`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_asrdiff.config.redaction import reject_url_credentials

type Role = Literal["asr", "tts", "speechglue-upstream", "speechglue-text-model"]

_LABEL = re.compile(r"([\w.-]+)=")
# The target of these kinds may contain commas, so it extends to the end of the argument.
_GREEDY_KIND = re.compile(r"\s*([\w.-]+=)?(cmd|openai):")


@dataclass(frozen=True)
class Spec:
    """One backend, as a flag or the config selects it."""

    role: Role
    label: str
    kind: str
    target: str
    base_directory: Path
    """The directory that relative paths in `target` start from."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, role: Role, text: str, base_directory: Path) -> Spec:
        reject_url_credentials(text)
        text = text.strip()
        match = _LABEL.match(text)
        kind, _, target = text[match.end() if match else 0 :].partition(":")
        return cls(role, match[1] if match else text, kind, target, base_directory)

    @property
    def body(self) -> str:
        return f"{self.kind}:{self.target}" if self.target else self.kind

    @property
    def path(self) -> Path:
        return self.base_directory / Path(self.target).expanduser()

    def __str__(self) -> str:
        """The flag that selects it, which is how messages name it."""
        label = "" if self.label == self.body else f"{self.label}="
        return f"--{self.role}={label}{self.body}"


def split_specs(argument: str) -> list[str]:
    parts = argument.split(",")
    for index, part in enumerate(parts):
        if _GREEDY_KIND.match(part):
            parts[index:] = [",".join(parts[index:])]
            break
    for part in parts:
        reject_url_credentials(part)  # First, since another part's error would quote `argument`.
    return parts
