"""What a tool call gets back: a cell, a text, the result of the user's function, or an error."""

import asyncio
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from pydantic import BaseModel

from promptlab.cases.cells import Frame, as_text
from promptlab.cases.tables import find_column
from promptlab.errors import PromptlabError, did_you_mean, listing
from promptlab.graders.transcript import arguments_of
from promptlab.inputs.experiment import Experiment
from promptlab.inputs.functions import Importer, signature
from promptlab.inputs.prompts import Case, Template, as_read
from promptlab.models.loop import call_user
from promptlab.models.request import TIMEOUT, Reply
from promptlab.models.session import Session
from promptlab.redaction import encodable, redact_error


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
