"""An HTTP POST with a deadline and bounded retries, which verifies TLS and follows no redirect."""

import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic, sleep
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from pytest_asrdiff.errors import BackendError, format_exception
from pytest_asrdiff.formatting import format_count, quote_text

_INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 120
_CHUNK_BYTES = 65_536
# ConnectionError includes a refused connection, as from a server that is restarting.
_CONNECTION_LOST = (ConnectionError, ssl.SSLEOFError, urllib3.exceptions.ProtocolError)


class _TransientError(BackendError):
    retry_after: float = 0


def send_post(
    url: str, *, timeout: float, retries: int, fixes: Mapping[int, str], **arguments: Any
) -> bytes:
    """Return the body of a 200 response.

    Args:
        url: The endpoint.
        timeout: The deadline of each attempt, in seconds.
        retries: The maximum number of retries after a timeout, a lost connection, or HTTP 408,
            429 or 5xx.
        fixes: The advice that the error message gives for each status code.
        **arguments: Passed to `requests.post`.
    """
    # Not an adapter with urllib3.Retry, which returns at the headers and so can't retry a timeout
    # in the body, and which drains an error's body with no deadline.
    backoff = _INITIAL_BACKOFF_SECONDS
    for _ in range(retries):
        try:
            return _post_once(url, timeout, fixes, arguments)
        except _TransientError as error:
            delay = max(backoff, error.retry_after)
        sleep(min(delay, _MAX_RETRY_AFTER_SECONDS))
        backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
    try:
        return _post_once(url, timeout, fixes, arguments)
    except _TransientError as error:
        raise BackendError(f"after {format_count(retries + 1, 'attempt')}, {error}") from None


def quote_body(body: bytes) -> str:
    return quote_text(" ".join(body.decode(errors="replace").split()), max_length=300)


def _post_once(
    url: str, timeout: float, fixes: Mapping[int, str], arguments: dict[str, Any]
) -> bytes:
    deadline = monotonic() + timeout
    body, outer_exception = bytearray(), sys.exception()
    try:
        with requests.post(
            url, timeout=timeout, allow_redirects=False, stream=True, **arguments
        ) as response:
            # The timeout of requests applies to each read, so a slow body would never trigger it.
            while not response.is_redirect and (
                chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True)
            ):
                body += chunk
                if monotonic() > deadline:
                    raise TimeoutError
    except (OSError, urllib3.exceptions.HTTPError) as error:
        chain: list[BaseException] = [error]
        # Python also chains the exception that the caller was handling, which is unrelated.
        while cause := chain[-1].__cause__ or chain[-1].__context__:
            if cause is outer_exception:
                break
            chain.append(cause)
        raise _build_transport_error(urlsplit(url).netloc, timeout, chain) from None
    if response.status_code != 200:
        raise _build_status_error(response, bytes(body), fixes)
    return bytes(body)


def _build_transport_error(host: str, timeout: float, chain: list[BaseException]) -> BackendError:
    """`chain` is an exception and its causes, ending with the root cause."""
    cause = chain[-1]
    if isinstance(cause, TimeoutError):
        return _TransientError(
            f"{host} timed out after {timeout:g} s. Check it, or raise the option `timeout`."
        )
    fix = "Check the address, and that the server is up."
    is_lost = any(isinstance(error, _CONNECTION_LOST) for error in chain)
    if "CERTIFICATE_VERIFY_FAILED" in str(cause):
        fix = "If you trust its issuer, name that certificate in REQUESTS_CA_BUNDLE."
    elif "SSL" in str(cause) and not is_lost:
        fix = "If it has no TLS, start the URL with http://."
    error_type = _TransientError if is_lost else BackendError
    return error_type(f"the connection to {host} failed ({format_exception(cause)}). {fix}")


def _build_status_error(
    response: requests.Response, body: bytes, fixes: Mapping[int, str]
) -> BackendError:
    status = response.status_code
    message = f"the server returned HTTP {status}"
    if response.is_redirect:
        return BackendError(
            f"{message}, a redirect to {quote_text(response.headers['Location'])}, which is not "
            "followed. Give the final URL."
        )
    message += f": {quote_body(body)}." if body else "."
    if status not in (408, 429) and status < 500:
        return BackendError(f"{message} {fixes.get(status, 'Check the options.')}")
    fix = "Lower `concurrency`" if status == 429 else "Check the server"
    error = _TransientError(f"{message} {fix}, or raise `retries`.")
    error.retry_after = _parse_retry_after(response)
    return error


def _parse_retry_after(response: requests.Response) -> float:
    """Return the delay in seconds. Services also send milliseconds, and fractions of a second."""
    for header, units_per_second in (("Retry-After-Ms", 1000), ("Retry-After", 1)):
        with suppress(KeyError, ValueError):
            return float(response.headers[header]) / units_per_second
    with suppress(urllib3.exceptions.InvalidHeader, ValueError):
        return urllib3.Retry().get_retry_after(response.raw) or 0  # An HTTP date.
    return 0
