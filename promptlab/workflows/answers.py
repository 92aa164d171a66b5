"""One side's answers, from a prompt, a column or the user's function."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, did_you_mean
from promptlab.inputs.functions import Binding, describe_crash
from promptlab.inputs.prompts import Case, Template
from promptlab.inputs.roles import ROLES
from promptlab.inputs.settings import Source
from promptlab.inputs.tables import find_column
from promptlab.models.loop import call_user, in_thread
from promptlab.models.request import TIMEOUT, CallError, Reply, Request
from promptlab.models.responses import answer_text
from promptlab.models.session import Session
from promptlab.redaction import redact
from promptlab.workflows.study import Study


@dataclass(frozen=True, slots=True)
class Output:
    """A row of ``outputs``. It has a text or an error."""

    id: str
    variant: str
    repeat: int
    text: str | None = None
    error: str | None = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    latency: float | None = None
    cached: bool = False
    truncated: bool = False


_FROM_REPLY = ("model", "input_tokens", "output_tokens", "cost", "latency", "cached", "truncated")


class Answerer:
    """It keeps its outputs, so a last pass over failed calls does not ask again for the others."""

    def __init__(
        self, study: Study, name: str, source: Source | None = None, *, refresh: bool = False
    ) -> None:
        self.name, self._model, self._refresh = name, study.experiment.model, refresh
        self.salt = ""
        self.outputs: dict[tuple[str, int], Output] = {}
        prompt = study.prompts[name] if source is None else source.text
        source = source or study.experiment.sources[name]
        if source.file and not (prompt or "").strip():
            raise PromptlabError(
                f'{source.file}: the {name} prompt is empty. Write it, or use {{text: ""}} for no prompt.'
            )
        self._template = None if prompt is None else Template(prompt, study.frame, f"the {name} prompt")
        self._column = source.column and _answers_column(study.frame, source.column)
        if source.column is not None and not self._column:
            raise PromptlabError(
                f'{study.frame.attrs["source"]}: no "{source.column}" column, which holds the '
                f"{name}'s answers. {did_you_mean(source.column, study.frame.columns)}"
            )
        owner = f"{study.experiment.name}, {name}"
        self._function = source.function and Binding(
            study.importer.find(source.function, owner), study.frame, owner, checks=False
        )
        self._at_once = asyncio.Semaphore(source.concurrency)

    async def answer(self, session: Session, case: Case, repeat: int) -> Output:
        known = self.outputs.get((case.id, repeat))
        if known is not None and (known.error is None or self._template is None):
            return known
        try:
            reply = await self._reply(session, case, repeat)
            details = {name: getattr(reply, name) for name in _FROM_REPLY}
            output = Output(case.id, self.name, repeat, redact(reply.text, session.secrets), **details)
        except CallError as error:
            output = Output(case.id, self.name, repeat, error=error.message)
        self.outputs[case.id, repeat] = output
        return output

    async def _reply(self, session: Session, case: Case, repeat: int) -> Reply:
        if self._template:
            request = Request(self._model, self._template.messages(case), repeat, salt=self.salt)
            return await session.ask(request, refresh=self._refresh)
        if self._column:
            if case.row[self._column] is None:
                raise CallError(f'The case has no "{self._column}".')
            return Reply(answer_text(case.row[self._column]))
        return await session.outside(lambda: self._call(case))

    async def _call(self, case: Case) -> Reply:
        async with self._at_once:
            started, limit = time.monotonic(), self._model.timeout or 5 * TIMEOUT
            try:
                async with asyncio.timeout(limit) as deadline:
                    text = await _returned_text(await call_user(self._function, case.row["input"], case.row))
                return Reply(text, latency=time.monotonic() - started)
            except Exception as error:
                if deadline.expired():
                    raise CallError(
                        f"The function did not return within {limit:g} s. Raise the model's `timeout`."
                    ) from None
                raise CallError(f"The function raised {describe_crash(error)}") from None


def _answers_column(cases: pd.DataFrame, name: str) -> str | None:
    # A column that has a role's name without the role, such as "reference", was renamed when it was read.
    renamed = name in ROLES and cases.attrs["roles"].get(name) != name and f"original_{name}" in cases
    return f"original_{name}" if renamed else find_column(cases, name)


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


def truncation_notes(answerers: list[Answerer]) -> list[str]:
    cut = {a.name: n for a in answerers if (n := sum(output.truncated for output in a.outputs.values()))}
    sides = ", ".join(f"{name} {n:,}" for name, n in cut.items())
    return (
        [f"Some answers reached the model's max_tokens, and were graded as far as they go: {sides}."]
        if cut
        else []
    )
