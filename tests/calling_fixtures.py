"""Fixtures for the tests of the call path."""

import gc
import os

import pytest
from calling import Job

from promptlab.models import limits


@pytest.fixture
def quick(monkeypatch):
    """Short waits, and none of the keys or addresses of whoever runs the tests."""
    monkeypatch.setattr(limits, "BACKOFF", 0.001)
    monkeypatch.setattr(limits, "_DEFAULT_PAUSE", 0.002)
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_AUTH_TOKEN", "_API_BASE", "_BASE_URL")):
            monkeypatch.delenv(name)
    # Scanning all that litellm and pandas have loaded takes a fifth of these tests' time.
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def job(server, write_experiment, sender):
    """The job, through each client library."""
    return Job(server, write_experiment, sender)


@pytest.fixture
def sdk_job(server, write_experiment):
    """The job through one library, for what does not depend on the send."""
    return Job(server, write_experiment)
