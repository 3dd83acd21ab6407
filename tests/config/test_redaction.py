import pytest

from pytest_asrdiff.config.redaction import reject_url_credentials
from pytest_asrdiff.errors import SettingError

SECRET_NAMES = """
code pass key subscription-key xToken client_secret password passwd pwd jwt bearer auth oauth
authorization sig X-Amz-Signature credential credentials cookie passphrase
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_secret_query_parameter_is_rejected(name):
    with pytest.raises(SettingError, match="api-key-env") as caught:
        reject_url_credentials(f"openai:http://localhost/v1?a=1&{name}=hunter2")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["api-version", "highpass", "two_pass", "language_code", "keys"])
def test_other_query_parameter_is_accepted(name):
    reject_url_credentials(f"openai:http://localhost/v1?{name}=1")
