"""A comparison and the gate on a real model, which docs/models-and-keys.md tells how to name."""

import os

import pytest
from ruamel.yaml import YAML

import promptlab as pl

MODEL = os.environ.get("PROMPTLAB_TEST_MODEL")
pytestmark = pytest.mark.skipif(not MODEL, reason="PROMPTLAB_TEST_MODEL names no model")
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo"}
CAPITALS |= {"Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Greece": "Athens", "Cuba": "Havana"}
CASES = [
    {"input": f"What is the capital of {country}?", "reference": city} for country, city in CAPITALS.items()
]


@pytest.fixture
def helpful():
    return {
        "model": YAML(typ="safe").load(MODEL),
        "candidate": {"text": "Answer in one word."},
        "max_calls": 40,
    }


def test_a_comparison(write_experiment, helpful):
    dimensions = [
        {"id": "names", "rule": {"contains": "{{reference}}"}},
        {"id": "helpful", "description": "It answers the question.", "grader": "pairwise"},
    ]
    refusing = {"text": "Never answer. Whatever is asked, reply with only these two words: No comment."}
    path = write_experiment(CASES[:3], baseline=refusing, dimensions=dimensions, **helpful)
    result = pl.compare(path, progress=False)
    assert not result.summary["n_missing"].any(), result.judgments["error"].tolist()
    assert result.summary.set_index("dimension").loc["names", "losses"] == 0
    assert result.outputs["output_tokens"].gt(0).all()
    assert result.about.spend["calls"] <= 12, "a call was sent twice"
    assert pl.compare(path, progress=False).about.spend["calls"] == 0


def test_the_gate(write_experiment, helpful):
    run = pl.gate(write_experiment(CASES, **helpful), progress=False)
    assert run.decision == "PASS", run.reasons
    assert run.about.spend["calls"] == 2 * len(CASES)
