"""The user's own functions: finding them by name, and passing them what they ask for."""

import importlib
import inspect
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, did_you_mean, listing
from promptlab.inputs.prompts import as_read
from promptlab.inputs.tables import find_column
from promptlab.redaction import redact_error

_WHOLE_CASE = ("case", "row")
_NOT_AN_ANSWER = (*_WHOLE_CASE, "input", "question", "reference", "expected", "context")
_imported: set[str] = set()
_importing = threading.Lock()


class Importer:
    """Imports from beside the experiment, afresh for each run so that edits take effect."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules: dict[str, Any] = {}

    def find(self, target: Any, owner: str) -> Callable[..., Any]:
        if callable(target):
            return target  # type: ignore[no-any-return]
        module, _, name = str(target).partition(":")
        if not module or not name:
            raise PromptlabError(f'{owner}: write the function as "module:name", such as "app:answer".')
        module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
        if module not in self._modules:
            try:
                self._modules[module] = self._import(module)
            except (Exception, SystemExit) as error:
                cause = describe_crash(error)
                raise PromptlabError(
                    f'{owner}: cannot import "{module}" ({cause}). It must be installed or beside '
                    "the experiment file, and run without errors."
                ) from error
        found = self._modules[module]
        for step in name.split("."):
            known = [n for n in dir(found) if not n.startswith("_")]
            if (found := getattr(found, step, None)) is None:
                raise PromptlabError(f'{owner}: "{module}" has no "{name}". {did_you_mean(step, known)}')
        if not callable(found):
            raise PromptlabError(f'{owner}: "{target}" is not a function. Name one that returns the result.')
        return found  # type: ignore[no-any-return]

    def _import(self, module: str) -> Any:
        with _importing:
            if not self._modules:
                for name in _imported:
                    sys.modules.pop(name, None)
                _imported.clear()
            if module not in _imported and (self._folder / f"{module}.py").is_file():
                sys.modules.pop(module, None)
            # It stays on the path, since a function may import its neighbours only when it is called.
            sys.path[:] = [str(self._folder), *(p for p in sys.path if p != str(self._folder))]
            importlib.invalidate_caches()
            before, no_bytecode = set(sys.modules), sys.dont_write_bytecode
            # Bytecode is matched by the second, so it would hide a quick edit.
            sys.dont_write_bytecode = True
            try:
                return importlib.import_module(module)
            finally:
                sys.dont_write_bytecode = no_bytecode
                _imported.update(name for name in set(sys.modules) - before if self._is_beside(name))

    def _is_beside(self, name: str) -> bool:
        top = self._folder / name.partition(".")[0]
        return top.name != "promptlab" and (top.is_dir() or top.with_suffix(".py").is_file())


class Binding:
    """Calls a function with the values that its parameters name.

    A parameter named after a column gets that cell, and ``case`` gets the whole row. Otherwise the
    first one gets the subject: the input for a function that answers, the answer for one that checks.
    """

    def __init__(
        self, function: Callable[..., Any], cases: pd.DataFrame, owner: str, *, checks: bool
    ) -> None:
        self.function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = [inspect.Parameter("subject", inspect.Parameter.VAR_POSITIONAL)]
        if not parameters:
            subject = "answer" if checks else "input"
            raise PromptlabError(f"{owner}: the function takes no arguments. Give it one, for the {subject}.")
        first, *others = parameters
        if checks and first.name in _NOT_AN_ANSWER:
            raise PromptlabError(
                f'{owner}: the first parameter gets the answer, but is called "{first.name}". '
                f"Write it as (answer, {first.name})."
            )
        self._first = None if checks else self._source(first.name, cases)
        self._first_keyword = first.name if first.kind is first.KEYWORD_ONLY else None
        self._named: dict[str, str] = {}
        for parameter in others:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if source := self._source(parameter.name, cases):
                self._named[parameter.name] = source
            elif parameter.default is parameter.empty:
                raise PromptlabError(
                    f'{owner}: no column fills the parameter "{parameter.name}". Give it a default, '
                    f'or name it "case" or one of {listing(cases.columns)}.'
                )

    @staticmethod
    def _source(name: str, cases: pd.DataFrame) -> str | None:
        if name in _WHOLE_CASE:
            return "*"
        return (column := find_column(cases, name)) and as_read(cases, column)

    def __call__(self, subject: Any, row: Mapping[str, Any]) -> Any:
        # An agent that appends to its messages must not change what the other side is asked.
        subject, values = deepcopy((subject, {**row, "*": dict(row)}))
        named = {name: values[source] for name, source in self._named.items()}
        first = values[self._first] if self._first else subject
        return (
            self.function(**{self._first_keyword: first}, **named)
            if self._first_keyword
            else self.function(first, **named)
        )


def describe_crash(error: BaseException) -> str:
    """The error, and the last line of the user's own code that it passed through."""
    ours = str(Path(__file__).parent.parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((ours, *map(sysconfig.get_path, ("stdlib", "purelib"))))
    ]
    where = f" ({Path(frames[-1].filename).name} line {frames[-1].lineno})" if frames else ""
    # Cut only after redacting, since half of a key is not recognised.
    return f"{type(error).__name__}: {redact_error(str(error))[:500]}{where}"
