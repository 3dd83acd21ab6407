import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme
from backend_helpers import format_table
from loopback import run_server

from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.runtime.session import Session


@pytest.fixture
def load_backend(make_session, tmp_path):
    """Load a backend from a config table, in a new session."""

    def load_handle(role, spec, flags=(), **options):
        (tmp_path / "pyproject.toml").write_text(format_table(role, spec, **options))
        return getattr(make_session(**dict(flags)), f"load_{role}")("it")

    return load_handle


@pytest.fixture
def start_server():
    with ExitStack() as servers:
        yield lambda *args: servers.enter_context(run_server(*args))


@pytest.fixture
def tls_context(tmp_path):
    """A server's TLS context, whose issuer is in issuer.pem."""
    issuer, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    issuer.issue_cert("127.0.0.1").configure_cert(tls)
    issuer.cert_pem.write_to_path(tmp_path / "issuer.pem")
    return tls


@pytest.fixture
def sleep_durations(monkeypatch):
    """The delays between retries, which are recorded instead of slept."""
    durations = []
    monkeypatch.setattr("pytest_asrdiff.backends.http.sleep", durations.append)
    return durations


@pytest.fixture(scope="session")
def real_models(model_cache, tmp_path_factory):
    """Piper and wav2vec, loaded once."""
    directory = tmp_path_factory.mktemp("models")
    session = Session(
        load_settings(
            {"cache": str(model_cache)}, working_directory=directory, root_directory=directory
        )
    )
    return SimpleNamespace(tts=session.load_tts("piper"), asr=session.load_asr("wav2vec"))


@pytest.fixture(scope="session")
def utterances(real_models):
    """Over 40 s of synthetic English speech."""
    return real_models.tts.speak_all(real_models.tts.session.corpus[:18])
