"""Things that tests need from outside the repository."""

import os
from pathlib import Path

import pytest

CORPUS = os.environ.get("INLAY_TEST_MODELS")
MINILM = "Xenova/all-MiniLM-L6-v2"


def unavailable(reason):
    """Skip on a developer's machine. In CI a skip would hide a broken set-up."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def download(repository, name):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        unavailable(f"cannot download {repository}: {error}")


def corpus(*patterns):
    """Parameters for the files of an optional collection of third-party models."""
    paths = sorted(path for pattern in patterns if CORPUS for path in Path(CORPUS).glob(pattern))
    absent = pytest.mark.skip(reason="no model collection: set INLAY_TEST_MODELS to its folder")
    found = [pytest.param(path, id=f"{path.parent.name}/{path.name}") for path in paths]
    return found or [pytest.param(None, marks=absent)]
