"""Timeouts and connectivity checks for the Hugging Face hub."""

import re
from pathlib import Path

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MAX_TIMEOUT_SECONDS = 86_400


def clamp_hub_timeout() -> int:
    """Cap HF_HUB_ETAG_TIMEOUT and return it. The hub's client overflows above 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return constants.HF_HUB_ETAG_TIMEOUT


def check_hub_reachable(repository: str, revision: str | None = None) -> None:
    """Fail fast, skipping the retries of `datasets`, unless it has a cached copy to use."""
    import datasets
    from datasets.naming import camelcase_to_snakecase
    from huggingface_hub import HfApi

    if datasets.config.HF_HUB_OFFLINE:
        return
    clamp_hub_timeout()
    try:
        HfApi().dataset_info(repository, revision=revision, timeout=5)
    except Exception:
        *owner, name = repository.split("/")
        cache_name = "___".join([*owner, camelcase_to_snakecase(name)])
        if not Path(datasets.config.HF_DATASETS_CACHE, cache_name).is_dir():
            raise
