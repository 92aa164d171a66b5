"""Asking the judge's model to write something: cases, themes or a prompt."""

from dataclasses import replace
from typing import Any

import pandas as pd
from pydantic import BaseModel

from promptlab.errors import PromptlabError
from promptlab.graders.questions import question
from promptlab.inputs.settings import HOSTED_JUDGE, Model
from promptlab.models.budget import price
from promptlab.models.replies import response_format
from promptlab.models.request import Request
from promptlab.run.plan import Plan
from promptlab.run.setup import Setup

Sections = list[tuple[str, str]]


def writer(setup: Setup, what: str) -> Model:
    if not setup.judge.writes:
        raise PromptlabError(f"The local judge cannot write {what}. Set a judge such as `{HOSTED_JUDGE}`.")
    return setup.judge.model


def request(
    judge: Model, material: Sections, ask: str, reply: type[BaseModel], repeat: int = 0, task: str = ""
) -> Request:
    """``task`` is what many requests share. It comes first, so that providers can cache it."""
    defaults: dict[str, Any] = {"response_format": response_format(reply.__name__.strip("_"), reply)}
    # A standing task is a reading, which should not vary. Writing should.
    defaults |= {"temperature": 0} if task else {}
    return Request(judge, question(task, material, ask), repeat, defaults, judging=True)


def with_step(plan: Plan, step: str, model: Model, calls: int, read: int, written: int = 500) -> Plan:
    """Add calls that a dry run cannot rehearse, since they depend on replies. The tokens are for each."""
    tokens = {"input_tokens": calls * read, "output_tokens": calls * written}
    row = {"step": step, "model": model.name, "calls": calls, "cached_calls": 0, **tokens}
    rows = [*plan.steps.to_dict("records"), row | {"cost": price(model, **tokens)}]
    return replace(plan, steps=pd.DataFrame(rows))
