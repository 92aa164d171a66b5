"""A variant, and the solvers that give its answers: a prompt, a column or the user's function."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel

from promptlab.cases.cells import Frame
from promptlab.cases.roles import ROLES
from promptlab.cases.tables import find_column
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.graders.base import Output
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.functions import Binding, Importer, describe_crash
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.settings import Model
from promptlab.models.budget import price
from promptlab.models.loop import call_user, in_thread
from promptlab.models.request import TIMEOUT, CallError, Reply, Request
from promptlab.models.responses import answer_text
from promptlab.models.session import Session

_FROM_REPLY = ("model", "input_tokens", "output_tokens", "cost", "latency", "cached", "truncated")


class Solver(Protocol):
    @property
    def columns(self) -> list[str]:
        """The case columns that its answers depend on, beside the input."""

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Reply:
        """The answer, or else a CallError. ``refresh`` passes over what is cached."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One side of a run. ``model`` is None where the answers come from a column or a function."""

    name: str
    model: Model | None
    solver: Solver

    async def answer(self, session: Session, case: Case, repeat: int, *, refresh: bool = False) -> Output:
        try:
            reply = await self.solver(session, case, repeat, refresh=refresh)
        except CallError as error:
            return Output(case.id, self.name, repeat, error=error.message)
        details = {name: getattr(reply, name) for name in _FROM_REPLY}
        if self.model:
            details |= {"time": reply.time, "messages": reply.message and [reply.message]}
        return Output(case.id, self.name, repeat, reply.text, **details)


@dataclass(frozen=True)
class PromptSolver:
    model: Model
    template: Template

    @property
    def columns(self) -> list[str]:
        return list(self.template.columns.values())

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Reply:
        model = self.model.model_copy(update={"tools": list(case.tools)}) if case.tools else self.model
        request = Request(model, self.template.messages(case), repeat, salt=session.salt)
        return await session.ask(request, refresh=refresh)


@dataclass(frozen=True)
class ColumnSolver:
    column: str

    @property
    def columns(self) -> list[str]:
        return []

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Reply:
        if case.row[self.column] is None:
            raise CallError(f'The case has no "{self.column}".')
        return Reply(answer_text(case.row[self.column]))


class FunctionSolver:
    def __init__(self, function: Binding, concurrency: int, timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._at_once = asyncio.Semaphore(concurrency)

    @property
    def columns(self) -> list[str]:
        return self._function.columns

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Reply:
        return await session.outside(lambda: self._call(case))

    async def _call(self, case: Case) -> Reply:
        async with self._at_once:
            started = time.monotonic()
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    returned = await call_user(self._function, case.row["input"], case.row)
                    text = await _returned_text(returned)
            except Exception as error:
                if deadline.expired():
                    raise CallError(
                        f"The function did not return within {self._timeout:g} s. "
                        "Raise the model's `timeout`."
                    ) from None
                raise CallError(f"The function raised {describe_crash(error)}") from None
            return Reply(text, latency=time.monotonic() - started, **_usage(returned))


def _usage(returned: Any) -> dict[str, Any]:
    """The tokens and the cost of a completion that a function returned. Of anything else they are unknown."""
    completion = returned.model_dump(warnings=False) if isinstance(returned, BaseModel) else returned
    if not isinstance(completion, dict) or not isinstance(usage := completion.get("usage"), dict):
        return {}
    read = usage.get("prompt_tokens", usage.get("input_tokens"))
    written = usage.get("completion_tokens", usage.get("output_tokens"))
    if not isinstance(read, int) or not isinstance(written, int):
        return {}
    model = str(completion.get("model") or "").strip()
    cost = price(Model(name=model), read, written) if model else None
    return {"model": model or None, "input_tokens": read, "output_tokens": written, "cost": cost}


async def _returned_text(value: Any) -> str:
    if isinstance(value, AsyncIterator | Iterator):
        pieces = (
            [p async for p in value] if isinstance(value, AsyncIterator) else await in_thread(list, value)
        )
        if not all(isinstance(piece, str | None) for piece in pieces):
            raise TypeError("its stream holds more than text. Yield each piece's text.")
        return "".join(filter(None, pieces))
    if choices := value.get("choices") if isinstance(value, dict) else getattr(value, "choices", None):
        # A whole completion has an id and a time, which would make every answer differ.
        first = choices[0] if isinstance(choices, list) else None
        value = first.get("message", value) if isinstance(first, dict) else getattr(first, "message", value)
    if (text := answer_text(value)) == object.__repr__(value):
        raise TypeError(f"it returned a {type(value).__name__}. Return text, or data that JSON can hold.")
    return text


def build_variant(
    name: str, side: str, template: Template | None, experiment: Experiment, cases: Frame, importer: Importer
) -> Variant:
    source, model = experiment.sources[side], experiment.model_of(side)
    if template is not None:
        return Variant(name, model, PromptSolver(model, template))
    if source.column is not None:
        return Variant(name, None, ColumnSolver(_answers_column(cases, source.column, name)))
    owner = f"{experiment.name}, {name}"
    function = Binding(importer.find(source.function, owner), cases, owner, checks=False)
    return Variant(name, None, FunctionSolver(function, source.concurrency, model.timeout or 5 * TIMEOUT))


def _answers_column(cases: Frame, name: str, side: str) -> str:
    # A column that has a role's name without the role, such as "reference", was renamed when it was read.
    if name in ROLES and cases.provenance.roles.get(name) != name and f"original_{name}" in cases:
        return f"original_{name}"
    if column := find_column(cases, name):
        return column
    raise PromptlabError(
        f'{cases.provenance.source}: no "{name}" column, which holds the {side}\'s answers. '
        f"{did_you_mean(name, cases.columns)}"
    )
