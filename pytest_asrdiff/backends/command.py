"""`cmd:PROGRAM ARGS`: any program as an ASR or a TTS."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from pytest_asrdiff.audio.decoding import decode_audio
from pytest_asrdiff.backends.base import (
    ASRBackend,
    Backend,
    Description,
    ExternalOptions,
    PositiveInt,
    Seconds,
    TTSBackend,
    read_options,
)
from pytest_asrdiff.backends.source_code import compute_script_digest
from pytest_asrdiff.config.settings import Settings, get_primary_language
from pytest_asrdiff.config.spec import Spec
from pytest_asrdiff.errors import BackendError, DataError, SettingError
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.types import Samples, to_wav

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_PLACEHOLDER_ALIASES = {"wav": "audio", "out": "audio", "output": "audio", "lang": "language"}
_SHELL_OPERATOR = re.compile(r"\|\|?|&&|;|<|[12&]?>>?(&[12]|/dev/null)?")
# Anywhere else, such as inside a script or markup, corpus text could be interpreted as code.
_TEXT_ARGUMENT = re.compile(r"([\w.-]+=)?\{text\}")
_MAX_STDERR_LENGTH = 500


class CommandOptions(ExternalOptions, frozen=True):
    timeout: Seconds = 300
    concurrency: PositiveInt = 1
    language: str | None = None


class _CommandBackend(Backend):
    placeholders: tuple[str, ...]
    portable = True

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._options = read_options(spec, CommandOptions)
        self._language = self._options.language or get_primary_language(settings.language)
        self.concurrency = self._options.concurrency

    def describe(self) -> Description:
        directory = self._spec.base_directory
        argv = _split_command(self._spec.target)
        self._program = _find_program(argv[0], directory)
        self._templates = [self._parse_template(argument) for argument in argv[1:]]
        return self._options.build_description(
            self._spec.body,
            command=self._spec.target,
            folder=directory,
            code=compute_script_digest(directory / argument for argument in argv),
            language=(self._options.language, self._language),
        )

    def _parse_template(self, argument: str) -> str:
        template = _PLACEHOLDER.sub(
            lambda match: f"{{{_PLACEHOLDER_ALIASES.get(match[1], match[1])}}}", argument
        )
        if (match := _PLACEHOLDER.fullmatch(template)) and match[1] not in self.placeholders:
            names = ", ".join(f"{{{name}}}" for name in self.placeholders)
            raise SettingError(f"{template} is not a placeholder. Known: {names}.")
        has_text = "text" in self.placeholders and "text" in _PLACEHOLDER.findall(template)
        if has_text and not _TEXT_ARGUMENT.fullmatch(template):
            raise SettingError(
                f"{{text}} is inside the argument {template!r}, where it could be read as code. "
                "Make it a separate argument, or omit it and read stdin."
            )
        return template

    def _has_placeholder(self, name: str) -> bool:
        return any(name in _PLACEHOLDER.findall(template) for template in self._templates)

    def _build_argv(self, **values: str) -> list[str]:
        argv = [self._program]
        for template in self._templates:
            argument = _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)
            # A leading space stops a text such as "--help" from being parsed as an option.
            needs_escape = argument.startswith("-") and not template.startswith("-")
            argv.append(f" {argument}" if needs_escape and "--" not in argv else argument)
        return argv


class CommandASR(_CommandBackend, ASRBackend):
    placeholders = ("audio", "language")
    _last_stderr = ""

    def transcribe(self, samples: Samples, language: str) -> str:
        with TemporaryDirectory(prefix="asrdiff-") as directory:
            path = Path(directory, "audio.wav")
            path.write_bytes(to_wav(samples))
            argv = self._build_argv(audio=str(path), language=self._options.language or language)
            if not self._has_placeholder("audio"):
                argv.append(str(path))
            stdout, self._last_stderr = run_program(
                argv, self._spec.base_directory, self._options.timeout
            )
        with suppress(UnicodeError):
            if b"\0" not in stdout:  # UTF-16 without a BOM would decode as UTF-8.
                return " ".join(stdout.decode("utf-8-sig").split())
        raise BackendError(
            f"it printed {stdout!r:.80}, which is not UTF-8 text. Make it print UTF-8."
        )

    def explain_empty_output(self) -> str:
        return f"it printed nothing. {self._last_stderr} Make it print the transcript on stdout."


class CommandTTS(_CommandBackend, TTSBackend):
    placeholders = ("text", "audio", "language")

    def speak(self, text: str) -> Samples:
        working_directory = self._spec.base_directory
        stdin = b"" if self._has_placeholder("text") else f"{text}\n".encode()
        with TemporaryDirectory(prefix="asrdiff-") as directory:
            path = Path(directory, "speech.wav")
            argv = self._build_argv(text=text, audio=str(path), language=self._language)
            stdout, stderr = run_program(argv, working_directory, self._options.timeout, stdin)
            try:
                # Some programs add a suffix to the output path, or print a path that they chose.
                if output_paths := sorted(path.parent.iterdir()):
                    return decode_audio(output_paths[0])
                printed_path = working_directory / stdout.strip().decode(errors="replace")
                return decode_audio(printed_path if os.path.isfile(printed_path) else stdout)
            except DataError as error:
                raise BackendError(
                    f"it produced no usable audio ({error}) {stderr} Make it write an audio file, "
                    "with its header, to {audio} or to stdout."
                ) from None


def run_program(
    argv: Sequence[str], working_directory: Path, timeout: float, stdin: bytes = b""
) -> tuple[bytes, str]:
    """Run `argv` with no shell. Return its stdout, and a sentence that quotes its stderr."""
    name = Path(argv[0]).name
    # Files, not pipes: a daemon that the program starts would hold a pipe open.
    with TemporaryFile() as stdin_file, TemporaryFile() as stdout, TemporaryFile() as stderr:
        stdin_file.write(stdin)
        stdin_file.seek(0)
        try:
            process = subprocess.Popen(
                argv,
                stdin=stdin_file,
                stdout=stdout,
                stderr=stderr,
                cwd=working_directory,
                start_new_session=True,
            )
        except OSError as error:
            raise BackendError(
                f"{name} can't be started ({error.strerror}). If it is a script, check its #! line."
            ) from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.returncode is None:
                _kill_process_tree(process)
        stdout.seek(0)
        stderr.seek(0)
        output, stderr_note = stdout.read(), _format_stderr(stderr.read())
    if status is None:
        raise BackendError(
            f"{name} timed out after {timeout:g} s. {stderr_note} "
            "Check it, or raise the option `timeout`."
        )
    if status:
        cause = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        raise BackendError(f"{name} {cause}. {stderr_note} Check its arguments.")
    return output, stderr_note


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _format_stderr(stderr: bytes) -> str:
    tail = " ".join(stderr.decode(errors="replace").split())[-_MAX_STDERR_LENGTH:]
    return f'Its stderr ends: "{escape_controls(tail)}".' if tail else "Its stderr is empty."


def _split_command(command: str) -> list[str]:
    try:
        argv = shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)
    except ValueError as error:
        raise SettingError(f"the command can't be parsed ({error}). Check its quotes.") from None
    if not argv:
        raise SettingError("the command is empty. Write cmd:PROGRAM ARGS.")
    for token in argv:
        if _SHELL_OPERATOR.fullmatch(token) and token in command.split():
            raise SettingError(
                f"{token} needs a shell, and none is used. Put the command in a script, or in "
                "sh -c '...'."
            )
    return [os.path.expanduser(token) if token.startswith("~/") else token for token in argv]


def _find_program(name: str, directory: Path) -> str:
    local_path = directory / name
    if path := (None if os.path.dirname(name) else shutil.which(name)) or shutil.which(local_path):
        return os.path.abspath(path)
    if local_path.is_file():
        raise BackendError(
            f"{local_path} is not executable. Run chmod +x on it, or put its interpreter first."
        )
    fix = "To set a variable, put `env` first." if "=" in name else "Install it, or give its path."
    raise BackendError(f"the program {name!r} is not found on PATH or in {directory}. {fix}")
