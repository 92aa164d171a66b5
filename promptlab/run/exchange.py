"""The solver for agents and conversations: a side replies, tools and the user answer, and so on."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import BaseModel

from promptlab.cases.cells import Frame, as_text, structured
from promptlab.cases.tables import find_column, place
from promptlab.errors import PromptlabError, did_you_mean, listing
from promptlab.graders.base import FRESH_FOR, Output
from promptlab.graders.transcript import arguments_of, said, turns_of, written
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.functions import Importer, signature
from promptlab.inputs.prompts import Case, Messages, Template, as_read
from promptlab.inputs.settings import Model
from promptlab.models.loop import call_user, together
from promptlab.models.request import TIMEOUT, CallError, Reply, Request
from promptlab.models.session import Session
from promptlab.redaction import disguise, encodable, redact_error
from promptlab.report.page import Turn


def defined_tools(experiment: Experiment, side: str) -> dict[str, dict[str, Any]]:
    """The definitions that a side is offered, by name. A function knows its tools by itself."""
    if experiment.sources[side].function is not None:
        return {name: {"name": name} for name in experiment.tool_results}
    tools = experiment.model_of(side).settings.get("tools") or []
    try:
        # Those of another type, such as a web search, are run by the provider.
        functions = [tool["function"] for tool in tools if tool["type"] == "function"]
        return {function["name"]: function for function in functions}
    except KeyError, TypeError:
        raise PromptlabError(
            f"{experiment.name}: list the model's `tools` as {{type: function, function: {{name: ...}}}}."
        ) from None


def shared_tools(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """Every side's tools, less whatever two sides define differently, which would tell them apart."""
    shared: dict[str, dict[str, Any]] = {}
    # A function's bare names come last, and take nothing away.
    for side, source in sorted(experiment.sources.items(), key=lambda item: item[1].function is not None):
        for name, tool in defined_tools(experiment, side).items():
            known = shared.setdefault(name, tool)
            if source.function is None:
                shared[name] = {key: value for key, value in known.items() if tool.get(key) == value}
    return dict(sorted(shared.items()))


def needed_column(cases: Frame, name: str, owner: str) -> str:
    if column := find_column(cases, name):
        return as_read(cases, column)
    raise PromptlabError(
        f'{cases.provenance.source}: no "{name}" column, which {owner} names. '
        f"{did_you_mean(name, cases.columns)}"
    )


class Tool:
    """One tool of one side, checked against its definition and the cases before any call."""

    def __init__(
        self,
        definition: Mapping[str, Any],
        side: str,
        experiment: Experiment,
        cases: Frame,
        importer: Importer,
    ) -> None:
        name, schema = definition["name"], definition.get("parameters") or {}
        owner = f"{experiment.name}, tool_results.{name}"
        if (source := experiment.tool_results.get(name)) is None:
            raise PromptlabError(
                f"{owner}: the model is offered this tool, and the exchange cannot go on without its result. "
                "Give it a `column`, a `text` or a `function`."
            )
        self._validator = _validator(schema, owner)
        self._column = source.column and needed_column(cases, source.column, f"`tool_results.{name}`")
        self._text = Template(source.text or "", cases, f"`tool_results.{name}`")
        self.columns = [self._column] if self._column else list(self._text.columns.values())
        self._function = None if source.function is None else importer.find(source.function, owner)
        self._takes_case = self._function is not None and _takes_case(self._function, schema, owner)
        if self._takes_case:
            self.columns = [column for column in cases.columns if column != "id"]
        self._at_once = asyncio.Semaphore(experiment.sources[side].concurrency)

    async def result(self, session: Session, case: Case, arguments: dict[str, Any]) -> str:
        if fault := next(self._validator.iter_errors(arguments), None):
            return f"Error: the arguments are wrong at {fault.json_path}: {fault.message}."
        if function := self._function:
            return (await session.outside(lambda: self._run(function, case, arguments))).text
        if self._column:
            return as_text(case.row[self._column]) or "Error: there is no result."
        return self._text.fill(case.row)

    async def _run(self, function: Callable[..., Any], case: Case, arguments: dict[str, Any]) -> Reply:
        if self._takes_case:
            arguments = arguments | {"case": deepcopy(dict(case.row))}
        try:
            async with self._at_once, asyncio.timeout(TIMEOUT):
                value = await call_user(lambda: function(**arguments))
            return Reply(as_text(value.model_dump() if isinstance(value, BaseModel) else value))
        except Exception as error:
            return Reply(f"Error: {type(error).__name__}: {redact_error(str(error))[:500]}")


def _validator(schema: Any, owner: str) -> Any:
    import jsonschema
    import referencing

    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise PromptlabError(
            f"{owner}: the tool's `parameters` are no JSON schema ({error.message}). Correct them."
        ) from None
    # An empty registry, so that a schema cannot make us fetch an address.
    return jsonschema.Draft202012Validator(schema, registry=referencing.Registry())


def _takes_case(function: Callable[..., Any], schema: Mapping[str, Any], owner: str) -> bool:
    """A function that does not fit its tool would fail both sides alike, and so pass for a tie."""
    takes, names = signature(function), list(schema.get("properties", []))
    extra = ["case"] if "case" in takes.parameters and "case" not in names else []
    try:
        if "properties" in schema:
            takes.bind(**dict.fromkeys(names + extra))
    except TypeError as error:
        raise PromptlabError(
            f"{owner}: the function does not fit the tool ({error}). Name its parameters as the tool does "
            f'({listing(names)}); one called "case" gets the row.'
        ) from None
    return bool(extra)


async def call_result(
    tools: Mapping[str, Tool], session: Session, case: Case, call: Mapping[str, Any]
) -> str:
    """The model's mistakes go back to it, which is how its recovery is tested."""
    name, arguments = call["function"]["name"], arguments_of(call)
    if name not in tools:
        text = f'Error: there is no tool "{name}". The tools are {listing(tools)}.'
    elif arguments is None:
        text = f"Error: the arguments are not a JSON object: {call['function']['arguments']}"
    else:
        text = await tools[name].result(session, case, arguments)
    return encodable(text)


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
