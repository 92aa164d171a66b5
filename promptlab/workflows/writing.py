"""The model that writes cases, themes and prompts, and what its calls add to a plan."""

from dataclasses import replace

import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.inputs.settings import HOSTED_JUDGE, Model
from promptlab.models.budget import price
from promptlab.run.plan import Plan
from promptlab.run.setup import Setup


def writer(setup: Setup, what: str) -> Model:
    if not setup.judge.writes:
        raise PromptlabError(f"The local judge cannot write {what}. Set a judge such as `{HOSTED_JUDGE}`.")
    return setup.judge.model


def with_step(plan: Plan, step: str, model: Model, calls: int, read: int, written: int = 500) -> Plan:
    """Add calls that a dry run cannot rehearse, since they depend on replies. The tokens are for each."""
    tokens = {"input_tokens": calls * read, "output_tokens": calls * written}
    row = {"step": step, "model": model.name, "calls": calls, "cached_calls": 0, **tokens}
    rows = [*plan.steps.to_dict("records"), row | {"cost": price(model, **tokens)}]
    return replace(plan, steps=pd.DataFrame(rows))
