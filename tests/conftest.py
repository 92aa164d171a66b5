import json
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import SENDERS, Server

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def _own_library(tmp_path, monkeypatch):
    """No test reads or writes the saved dimensions of whoever runs it."""
    monkeypatch.setenv("PROMPTLAB_DIMENSIONS", str(tmp_path / "library.yaml"))


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(params=SENDERS)
def sender(request):
    """Runs a test through each real client library."""
    return request.param


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return folder


@pytest.fixture
def write_experiment(tmp_path):
    """Writes an experiment file and its cases. ``cases`` is a number or a list of dicts."""

    def write(cases=30, name="experiment.yaml", **keys):
        if isinstance(cases, int):
            cases = [
                {"id": f"c{i}", "input": f"Question {i}", "reference": f"Fact {i}"} for i in range(cases)
            ]
        (tmp_path / "cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
        (tmp_path / name).write_text(json.dumps({"cases": "cases.jsonl", **keys}, indent=1))
        return tmp_path / name

    return write


@pytest.fixture
def command(tmp_path):
    """Runs the command line as a whole process, in the test's folder."""

    def run(*arguments, **options):
        line = [sys.executable, "-m", "promptlab", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, **{"cwd": tmp_path, **options})

    return run
