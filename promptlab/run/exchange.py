"""The solver for agents and conversations: a side replies, tools and the user answer, and so on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from promptlab.cases.cells import Frame, as_text, structured
from promptlab.cases.tables import place
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.graders.base import FRESH_FOR, Output
from promptlab.graders.transcript import arguments_of, said, turns_of, written
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.functions import Importer
from promptlab.inputs.prompts import Case, Messages, Template
from promptlab.inputs.settings import Model
from promptlab.models.loop import together
from promptlab.models.request import CallError, Reply, Request
from promptlab.models.session import Session
from promptlab.redaction import disguise
from promptlab.report.page import Turn
from promptlab.run.tools import Tool, call_result, defined_tools, needed_column, shared_tools

_END = "[END]"
_PLAYING = (
    "You are the user in a chat with an assistant, and never the assistant. Write only your next message. "
    f"When you have what you came for, or see that you will not get it, write only {_END}."
)


class Speaker(Protocol):
    """A side that can reply again: a prompt or a function."""

    @property
    def columns(self) -> list[str]: ...

    async def reply(self, session: Session, case: Case, later: Messages, repeat: int, refresh: bool) -> Reply:
        """Its reply to the case's input and the messages that have followed."""


@dataclass(frozen=True)
class ScriptedUser:
    columns: list[str]
    later: dict[str, list[str]]

    def turns(self, case: Case) -> int:
        return 1 + len(self.later.get(case.id, []))

    async def reply(self, session: Session, case: Case, later: Messages, repeat: int, refresh: bool) -> str:
        return self.later[case.id][sum(message["role"] == "user" for message in later)]


@dataclass(frozen=True)
class PlayedUser:
    model: Model
    persona: Template
    max_turns: int

    @property
    def columns(self) -> list[str]:
        return list(self.persona.columns.values())

    def turns(self, case: Case) -> int:
        return self.max_turns

    async def reply(
        self, session: Session, case: Case, later: Messages, repeat: int, refresh: bool
    ) -> str | None:
        """It reads what a user would, with the roles reversed: no prompt, no tool call and no reasoning."""
        chat = [
            {"role": "system", "content": f"{self.persona.fill(case.row)}\n\n{_PLAYING}"},
            {"role": "user", "content": "How can I help?"},
            {"role": "assistant", "content": case.question},
        ]
        for message in later:
            if message["role"] == "user":
                chat.append({"role": "assistant", "content": message["content"]})
            elif message["role"] == "assistant" and not message.get("tool_calls"):
                chat.append({"role": "user", "content": disguise(said(message))})
        try:
            reply = await session.ask(Request(self.model, chat, repeat, salt=session.salt), refresh=refresh)
        except CallError as error:
            raise CallError(f"The model that plays the user failed: {error}") from None
        if not reply.text.strip():
            raise CallError("The model that plays the user said nothing. Set another `conversation.model`.")
        return None if _END in reply.text else reply.text


class ExchangeSolver:
    """A cached reply keeps its calls' ids, so the requests that follow it are the same on a rerun."""

    def __init__(
        self, speaker: Speaker, side: str, experiment: Experiment, cases: Frame, importer: Importer
    ) -> None:
        self._speaker, self._experiment = speaker, experiment
        self._cached = experiment.sources[side].function is None
        shared = shared_tools(experiment)
        for name in experiment.tool_results.keys() - shared.keys():
            raise PromptlabError(
                f"{experiment.name}, tool_results.{name}: no model has this among its `tools`. Add it there. "
                f"{did_you_mean(name, shared) if shared else ''}"
            )
        self._offered = [Turn("Tool available", as_text(tool)) for tool in shared.values()]
        self._tools = {
            name: Tool(definition, side, experiment, cases, importer)
            for name, definition in defined_tools(experiment, side).items()
        }
        self._user = _user(experiment, cases)

    @property
    def columns(self) -> list[str]:
        read = [column for tool in self._tools.values() for column in tool.columns]
        return [*self._speaker.columns, *self._user.columns, *read]

    async def __call__(self, session: Session, case: Case, repeat: int, *, refresh: bool) -> Output:
        messages: Messages = []
        replies: list[Reply] = []
        text, error = None, None
        try:
            await self._converse(session, case, repeat, refresh, messages, replies)
            text = replies[-1].text
        except CallError as failure:
            error = failure.message
        times = [reply.time for reply in replies if self._cached]
        # The first version of the cache kept no time, and no message that could be sent back.
        if times and not refresh and (min(times) == 0 or max(times) - min(times) > FRESH_FOR):
            return await self(session, case, repeat, refresh=True)
        return Output.of(
            case,
            repeat,
            replies,
            text=text,
            error=error,
            messages=messages,
            time=min(times, default=None),
            transcript=written([*self._offered, *turns_of(messages)]) if messages else None,
        )

    async def _converse(
        self,
        session: Session,
        case: Case,
        repeat: int,
        refresh: bool,
        messages: Messages,
        replies: list[Reply],
    ) -> None:
        """It fills the two lists as it goes, so that a failure can show how far it came."""
        turn, steps = 1, 0
        while True:
            reply = await self._speaker.reply(session, case, list(map(_sendable, messages)), repeat, refresh)
            replies.append(reply)
            steps += 1
            if self._experiment.tool_results and reply.message and reply.message.get("tool_calls"):
                calls = _whole_calls(reply.message["tool_calls"], len(messages))
                messages.append(reply.message | {"tool_calls": calls})
                if steps == self._experiment.max_steps:
                    raise CallError(f"It ran out of steps: still calling tools at `max_steps` ({steps}).")
                results = await together(*(call_result(self._tools, session, case, call) for call in calls))
                for call, result in zip(calls, results, strict=True):
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
                continue
            messages.append({"role": "assistant", "content": reply.text})
            if turn == self._user.turns(case):
                return
            if not reply.text.strip():
                raise CallError(f"Its answer in turn {turn} is empty.")
            if (asked := await self._user.reply(session, case, messages, repeat, refresh)) is None:
                return
            messages.append({"role": "user", "content": asked})
            turn, steps = turn + 1, 0


def _whole_calls(calls: Sequence[dict[str, Any]], position: int) -> list[dict[str, Any]]:
    """Some servers, and users' functions, leave out a call's id or give its arguments as data."""
    whole = []
    for number, call in enumerate(calls):
        asked = call.get("function") or call
        function = {"name": as_text(asked.get("name")), "arguments": as_text(asked.get("arguments"))}
        call_id = call.get("id") or f"call_{position}_{number}"
        whole.append(call | {"id": call_id, "type": "function", "function": function})
    return whole


def _sendable(message: dict[str, Any]) -> dict[str, Any]:
    """Providers refuse a history with malformed arguments. The tool's error quotes them instead."""
    if not message.get("tool_calls"):
        return message
    calls = [
        call if arguments_of(call) else call | {"function": call["function"] | {"arguments": "{}"}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _user(experiment: Experiment, cases: Frame) -> ScriptedUser | PlayedUser:
    conversation = experiment.conversation
    if conversation is None:
        return ScriptedUser([], {})
    if experiment.user_model:
        persona = Template(conversation.user or "", cases, "`conversation.user`")
        return PlayedUser(experiment.user_model, persona, conversation.max_turns)
    column = needed_column(cases, conversation.turns or "", "`conversation.turns`")
    rows = zip(cases.index, cases["id"], cases[column], strict=True)
    later = {case: _later_messages(cell, place(cases, index)) for index, case, cell in rows}
    if not any(later.values()):
        raise PromptlabError(f'{cases.provenance.source}: "{column}" holds no later messages. Fill it in.')
    return ScriptedUser([column], later)


def _later_messages(cell: Any, where: str) -> list[str]:
    items = structured(cell)
    if not isinstance(items, list):
        items = [cell] if as_text(cell).strip() else []
    texts = [i.get("content") if isinstance(i, dict) and i.get("role") == "user" else i for i in items]
    broken_list = isinstance(cell, str) and items == [cell] and cell.lstrip().startswith(('["', "['", "[{"))
    if broken_list or any(isinstance(text, dict | list) or not as_text(text).strip() for text in texts):
        raise PromptlabError(
            f'{where}: write the later messages as a list of texts, as in ["Why?", "Thanks."].'
        )
    return list(map(as_text, texts))


def exchange_settings(experiment: Experiment) -> list[Any]:
    """Those of these keys that shape the answers, for a run's fingerprint."""
    if not experiment.has_exchanges:
        return []
    results = {name: source.written() for name, source in experiment.tool_results.items()}
    conversation = experiment.conversation and experiment.conversation.model_dump(exclude={"model"})
    user = experiment.user_model
    return [results, experiment.max_steps, conversation, user and [user.name, user.api_base, user.settings]]
