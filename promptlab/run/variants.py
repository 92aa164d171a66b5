"""A variant, and the solvers that give its answers: a prompt, a column, a function or an exchange."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

from pydantic import BaseModel

from promptlab.cases.cells import Frame
from promptlab.cases.roles import ROLES
from promptlab.cases.tables import find_column
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.graders.base import Output
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.functions import Binding, Importer, stamp
from promptlab.inputs.prompts import Case, Messages, Template
from promptlab.inputs.settings import Model
from promptlab.models.budget import price
from promptlab.models.loop import call_user
from promptlab.models.request import TIMEOUT, CallError, Reply, Request
from promptlab.models.responses import answer_text
from promptlab.models.session import Session
from promptlab.models.waiting import users_code
from promptlab.run.exchange import ExchangeSolver


class Solver(Protocol):
    @property
    def columns(self) -> list[str]:
        """The case columns that its answers depend on, beside the input."""

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Output:
        """The answer, or else a CallError. ``refresh`` passes over what is cached."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One side of a run. ``model`` is None where the answers come from a column or a function."""

    name: str
    model: Model | None
    solver: Solver

    async def answer(self, session: Session, case: Case, repeat: int, *, refresh: bool = False) -> Output:
        try:
            output = await self.solver(session, case, repeat, refresh=refresh)
        except CallError as error:
            return Output(case.id, self.name, repeat, error=error.message)
        return replace(output, variant=self.name)


@dataclass(frozen=True)
class PromptSolver:
    model: Model
    template: Template

    @property
    def columns(self) -> list[str]:
        return list(self.template.columns.values())

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Output:
        reply = await self.reply(session, case, [], repeat, refresh)
        messages = reply.message and [reply.message]
        return Output.of(case, repeat, [reply], text=reply.text, messages=messages, time=reply.time)

    async def reply(self, session: Session, case: Case, later: Messages, repeat: int, refresh: bool) -> Reply:
        model = self.model.model_copy(update={"tools": list(case.tools)}) if case.tools else self.model
        request = Request(model, [*self.template.messages(case), *later], repeat, salt=session.salt)
        return await session.ask(request, refresh=refresh)


@dataclass(frozen=True)
class ColumnSolver:
    column: str

    @property
    def columns(self) -> list[str]:
        return []

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Output:
        if case.row[self.column] is None:
            raise CallError(f'The case has no "{self.column}".')
        return Output.of(case, repeat, [], text=answer_text(case.row[self.column]))


class FunctionSolver:
    def __init__(
        self, function: Binding, concurrency: int, timeout: float, owner: str, code: str, *, chats: bool
    ) -> None:
        self._function, self._timeout, self._chats = function, timeout, chats
        self._owner, self._code = owner, code
        self._at_once = asyncio.Semaphore(concurrency)

    @property
    def columns(self) -> list[str]:
        return self._function.columns

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Output:
        reply = await self.reply(session, case, [], repeat, refresh)
        return Output.of(case, repeat, [reply], text=reply.text)

    async def reply(self, session: Session, case: Case, later: Messages, repeat: int, refresh: bool) -> Reply:
        given = case.row["input"]
        if later or self._chats:
            opening = given if isinstance(given, list) else [{"role": "user", "content": given}]
            given = [*opening, *later]
        row = {**case.row, "input": given}
        key = [self._code, self._timeout, case.id, row, repeat]
        return await session.outside(lambda: self._call(row), self._owner, key)

    async def _call(self, row: dict[str, Any]) -> Reply:
        async with self._at_once:
            started = time.monotonic()
            async with users_code("The function", self._timeout):
                returned = await call_user(self._function, row["input"], row)
                answer = _first_choice(returned)
                text = await _returned_text(answer)
            latency = time.monotonic() - started
            return Reply(text, latency=latency, message=_message(answer), **_usage(returned))


def _first_choice(value: Any) -> Any:
    """A whole completion has an id and a time, which would make every answer differ."""
    choices = value.get("choices") if isinstance(value, dict) else getattr(value, "choices", None)
    first = choices[0] if choices and isinstance(choices, list) else None
    return first.get("message", value) if isinstance(first, dict) else getattr(first, "message", value)


def _message(answer: Any) -> dict[str, Any] | None:
    """The answer, if it is an assistant's message that calls tools."""
    data = answer.model_dump(exclude_none=True, warnings=False) if isinstance(answer, BaseModel) else answer
    if not isinstance(data, dict) or data.get("role") != "assistant":
        return None
    calls = data.get("tool_calls")
    return data if isinstance(calls, list) and all(isinstance(call, dict) for call in calls) else None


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


async def _collected(stream: AsyncIterator[Any]) -> list[Any]:
    return [piece async for piece in stream]


async def _returned_text(value: Any) -> str:
    if isinstance(value, AsyncIterator | Iterator):
        pieces = await call_user(_collected if isinstance(value, AsyncIterator) else list, value)
        if not all(isinstance(piece, str | None) for piece in pieces):
            raise TypeError("its stream holds more than text. Yield each piece's text.")
        return "".join(filter(None, pieces))
    if (text := answer_text(value)) == object.__repr__(value):
        raise TypeError(f"it returned a {type(value).__name__}. Return text, or data that JSON can hold.")
    return text


def build_variant(
    name: str, side: str, template: Template | None, experiment: Experiment, cases: Frame, importer: Importer
) -> Variant:
    source, model = experiment.sources[side], experiment.model_of(side)
    owner = f"{experiment.name}, {name}"
    if source.column is not None:
        if experiment.has_exchanges:
            raise PromptlabError(
                f"{owner}: a column's answers are fixed, so `tool_results` and `conversation` cannot apply. "
                "Give this side a prompt or a function."
            )
        return Variant(name, None, ColumnSolver(_answers_column(cases, source.column, name)))
    speaker: PromptSolver | FunctionSolver
    if template is not None:
        speaker = PromptSolver(model, template)
    else:
        function = Binding(importer.find(source.function, owner), cases, owner, checks=False)
        chats = experiment.conversation is not None
        if chats and "input" not in function.columns:
            raise PromptlabError(
                f"{owner}: the function would not see the conversation. Let it take `input`."
            )
        code = stamp(function.function, experiment.folder, but=experiment.name)
        timeout = model.timeout or 5 * TIMEOUT
        speaker = FunctionSolver(function, source.concurrency, timeout, owner, code, chats=chats)
    solver = (
        ExchangeSolver(speaker, side, experiment, cases, importer) if experiment.has_exchanges else speaker
    )
    return Variant(name, None if template is None else model, solver)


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
