"""Secrets: rejecting them in URLs, reading API keys, and redacting both from any output."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from pytest_asrdiff.errors import BackendError, SettingError, format_exception

if TYPE_CHECKING:
    from pytest_asrdiff.config.settings import Settings

_PLACEHOLDER = "[hidden]"
# What the name of a flag, variable, header or query parameter that holds a secret looks like.
_NAME = r"""(?: (?:api|access|secret|auth|private|subscription|client)?
                (?:key|token|secret) | [a-z]{,12}passw(?:or)?d | pass(?:phrase)? | credentials?
              | auth(?:orization)? | cookie | signature | sig | jwt )"""
_VALUE = r"""(?: "(?P<double>[^"]+)" | '(?P<single>[^']+)' | (?P<bare>[^\s"']+) )"""
_SECRET_VARIABLE = rf"(?ix) (?:^|[_.-]) {_NAME} (?:$|[_.-])"
_SECRETS_IN_CONTEXT = [
    rf"(?ix) (?<![\w-]) --? (?:[a-z0-9]+[-_])* {_NAME} \s+ (?!-) {_VALUE}",  # --api-key VALUE
    rf"(?ix) (?<![a-z0-9]) {_NAME} (?:_\w+)? [\"']? \s? [=:] \s?"
    rf" (?: (?:bearer|basic|token) \s+ )? {_VALUE}",
    rf"(?ix) \b bearer \s+ {_VALUE}",
    rf"(?ix) (?<!\S) (?:-u|--user) [\s=] [\"']? [^\s:]+ : {_VALUE}",  # curl's user:password
    r"://[^\s/:@]*:(?P<bare>[^\s@]+)@",
]
_URL_SPEC = r"(?s)\s*(?:[\w.-]+=)?(?!cmd:)(?:(?:[\w-]+:\s*)?\w+://|openai:)(.*)"
_URL_CREDENTIALS = rf"""(?ix)
      ^[^/?\#]*@                       # user:password@host
    | ^[^/?\#[]*:(?!\d+[/?\#]).*@      # the same, with a slash in the password
    | [?&;\#] (code | pass | [^=&]* (?!pass=) ({_NAME} | pwd | bearer)) =
    | =sk-
"""
# One pattern each, since `re` finds a literal prefix much faster than an alternation.
_PREFIXED_TOKENS = [
    rf"{prefix}(?<!\w{prefix})(?=[\w.-]*[0-9A-Z])[\w.-]{{16,}}"
    for prefix in (
        *("sk-", "sk_", "hf_", "gsk_", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-"),
        *("xoxb-", "xoxp-", "AKIA", "AIza", "eyJ"),
    )
]
# An argument of `cmd:` like this is usually a key, unless it names a file.
_RANDOM_ARGUMENT = r"(?<![\w./-])(?=[\w+]*\d)(?=[\w+]*[A-Za-z])[A-Za-z0-9+]{20,}(?![\w./-])"
# A value like this, such as the dummy key "EMPTY", can occur in a real transcript.
_COMMON_VALUE = r".{0,5}|[A-Za-z]{,12}|[\d.]{,7}"
_TOKEN = r"[\w+/=%*~\\-]+(?:\.[\w+/=%*~\\-]+)*"
# Messages truncate long values, so a prefix this long is redacted too.
_MIN_PREFIX_LENGTH = 16
# Servers also echo a key escaped or partly masked, so in their errors any substring this long is.
_MIN_SUBSTRING_LENGTH = 6


class Redactor:
    """Call it on a text to redact the run's secrets. Placeholders differ, so that labels do."""

    def __init__(
        self, settings: Settings, arguments: Iterable[str], environment: Mapping[str, str]
    ) -> None:
        self._placeholders: dict[str, str] = {}
        self._replacements: dict[str, str] = {}
        tables = settings.tables.values()
        texts = [f"{key}={value}" for table in tables for key, value in table.items()]
        texts += [spec.body for spec in (*settings.asr, *settings.tts)]
        texts += [*arguments, " ".join(arguments), settings.data or "", settings.second_voice or ""]
        for text in texts:
            for context, secret in _find_secrets(text):
                self._add_secret(secret, context)
        variables = {table.get(key) for table in tables for key in ("api-key-env", "api_key_env")}
        for name, value in sorted(environment.items()):
            is_secret = re.search(_SECRET_VARIABLE, name) and not os.path.exists(value)
            if is_secret or name in variables:
                self._add_secret(value.strip())
        literals = map(re.escape, sorted(self._replacements, key=len, reverse=True))
        secrets = (secret for secret in self._placeholders if secret in self._replacements)
        prefixes = (re.escape(secret[:_MIN_PREFIX_LENGTH]) + r"[\w-]*" for secret in secrets)
        self._patterns = [*literals, *prefixes, *_PREFIXED_TOKENS]
        self._regex = re.compile("|".join(self._patterns))

    def _add_secret(self, secret: str, context: str = "") -> None:
        """A common value is redacted only within its `context`."""
        is_common = re.fullmatch(_COMMON_VALUE, secret)
        if (is_common and not context) or not secret:
            return
        suffix = f" {len(self._placeholders) + 1}" if self._placeholders and context else ""
        placeholder = self._placeholders.setdefault(secret, f"[hidden{suffix}]")
        if context:
            self._replacements[context] = placeholder.join(context.rsplit(secret, 1))
        if not is_common:
            self._replacements[secret] = placeholder

    def __call__(self, text: str) -> str:
        return self._regex.sub(lambda match: self._replacements.get(match[0], _PLACEHOLDER), text)

    def contains_secret(self, text: str) -> bool:
        """Faster than a call, on a very long text."""
        return any(re.search(pattern, text) for pattern in self._patterns)

    def redact_command(self, arguments: list[str]) -> list[str]:
        """Redact a command line, in which a flag's value may be a separate argument."""
        redacted = list(map(self, arguments))
        for index in range(1, len(arguments)):
            if f"{arguments[index - 1]} {arguments[index]}" in self._replacements:
                redacted[index] = self._placeholders.get(arguments[index], _PLACEHOLDER)
        return redacted

    def redact_message(self, text: str) -> str:
        """Redact an error message, which may also quote secrets that are not the run's."""
        text = self(text)
        for _, secret in _find_secrets(text):
            if not re.fullmatch(_COMMON_VALUE, secret) and "[hidden" not in secret:
                text = text.replace(secret, _PLACEHOLDER)
        return text


class ApiKey:
    """An API key from the environment, kept out of every message and traceback.

    No method holds the key in a local variable, which `--showlocals` would print.
    """

    def __init__(self, variable: str | None) -> None:
        self._value = os.environ.get(variable, "").strip() if variable else ""
        if variable is None:
            return
        # Any other value of `api-key-env` may be the key itself, so it is never printed.
        is_name = re.fullmatch(r"[A-Z]+[0-9]*(_[A-Z0-9]*)*", variable)
        name = variable if is_name else "that `api-key-env` names"
        if not self._value:
            raise SettingError(
                f"the environment variable {name} is unset or empty. Put the API key in it; "
                "`api-key-env` takes the variable's name, never the key."
            )
        if not re.fullmatch("[!-~]+", self._value):
            raise SettingError(
                f"the environment variable {name} contains a space, a line break or a non-ASCII "
                "character. Put only the API key in it."
            )

    def authorize_request(self, request: Any) -> Any:
        """The `auth` hook of requests. Passing one also disables its .netrc lookup."""
        if self._value:
            request.headers["Authorization"] = f"Bearer {self._value}"
        return request

    def is_echoed_in(self, text: str) -> bool:
        return self._value in text and not re.fullmatch(_COMMON_VALUE, self._value)

    def call_redacted[T](self, function: Callable[[], T]) -> T:
        """Call `function`. An exception loses its traceback, whose locals hold the headers."""
        try:
            return function()
        except Exception as error:
            message = self._redact_message(format_exception(error))
        except BaseException as interruption:
            raise interruption.with_traceback(None) from None
        raise BackendError(message)

    def _redact_message(self, text: str) -> str:
        if len(self._value) >= _MIN_SUBSTRING_LENGTH:
            text = text.replace(self._value, _PLACEHOLDER)
        return re.sub(_TOKEN, self._redact_token, text)

    def _redact_token(self, match: re.Match[str]) -> str:
        token, length = match[0], _MIN_SUBSTRING_LENGTH
        substrings = (token[start : start + length] for start in range(len(token) - length + 1))
        overlaps_key = token == self._value or any(part in self._value for part in substrings)
        return _PLACEHOLDER if overlaps_key else token


def reject_url_credentials(spec: str) -> None:
    """A spec appears in test ids, which can't be redacted, so its URL must contain no secret."""
    if (match := re.match(_URL_SPEC, spec)) and re.search(_URL_CREDENTIALS, unquote(match[1])):
        raise SettingError(
            "A backend's URL contains credentials (a user, a password or a key), which reports "
            "would show. Remove them, put the key in an environment variable, and name that with "
            'api-key-env = "NAME" in [tool.asrdiff.asr.LABEL].'
        )


def _find_secrets(text: str) -> Iterator[tuple[str, str]]:
    """Yield each secret as `(context, secret)`, where the context includes its name."""
    for pattern in _SECRETS_IN_CONTEXT:
        for match in re.finditer(pattern, text):
            secret = match[match.lastgroup or 0]
            is_variable = match[0].lower().startswith("key_env=") or secret.startswith("$")
            if not (is_variable or os.path.exists(secret)):
                yield match[0], secret
                # In a URL or a shell script, it ends at the first separator.
                if secret != (prefix := re.split("[&;]", secret)[0]):
                    yield match[0].removesuffix(secret[len(prefix) :]), prefix
    for argument in re.findall(_RANDOM_ARGUMENT, text.partition("cmd:")[2].partition("\n")[0]):
        if not os.path.exists(argument):
            yield argument, argument
