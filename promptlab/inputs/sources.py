"""Where the parts of an exchange come from: a side's answers, what tools return, and the user's turns."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, model_validator

from promptlab.cases.text import decode, read_text
from promptlab.errors import PromptlabError
from promptlab.inputs.settings import BadKey, Count, Model, Settings

_SOURCE_FORMS = '{file: prompts/v1.md}, {text: ...}, {column: answer} or {function: "app:answer"}'


def _function_name(function: Any) -> str:
    """Never its repr, which for a partial or an object may show a key."""
    if isinstance(function, str):
        return function
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


Function = Annotated[Any, PlainSerializer(_function_name, when_used="unless-none")]
"""The user's function or its "module:name". It is recorded by name."""


class Source(Settings):
    """Where one side's answers come from. Exactly one of the four forms is set."""

    file: Path | None = None
    git: str | None = None
    """The revision at which ``file`` is read."""
    text: str | None = None
    column: str | None = None
    function: Any = None
    concurrency: Count = 8
    """How many calls of ``function`` run at once."""
    model: Model | None = None
    """It replaces the experiment's, for this side."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError(f"say what this is: {_SOURCE_FORMS}.")
        if isinstance(data, Path):
            return {"file": data}
        return {"function": data} if callable(data) else data

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if sum(form is not None for form in (self.file, self.text, self.column, self.function)) != 1:
            raise ValueError(f"give exactly one of {_SOURCE_FORMS}.")
        if self.git is not None and (self.file is None or not re.fullmatch(r"[^-:\s][^:\n]*", self.git)):
            raise BadKey("git", "give a file and a revision, as in {file: prompt.md, git: origin/main}.")
        if self.model and self.file is None and self.text is None:
            raise BadKey(
                "model", "only a prompt is sent to a model. Remove it, or give a `file` or a `text`."
            )
        return self

    def prompt(self, folder: Path) -> str | None:
        """The prompt's text, or None if the answers come from a column or a function."""
        if self.file is None:
            return self.text
        if self.git is None:
            return read_text(folder / self.file)
        # git keeps a link as the name of its target, so the link is followed first.
        path = Path(os.path.relpath((folder / self.file).resolve(), folder.resolve())).as_posix()
        command = ["git", "cat-file", "blob", f"{self.git}:./{path}"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        except OSError as error:
            raise PromptlabError(f"{self}: git cannot be run ({error.strerror}). Install it.") from None
        if done.returncode:
            raise PromptlabError(
                f"{self}: git cannot read it ({done.stderr.decode(errors='replace').strip()}). Check that "
                "the file is committed there. In CI, fetch the history, as with `fetch-depth: 0`."
            )
        return decode(done.stdout, str(self))

    def __str__(self) -> str:
        if self.function is not None:
            return f"function {_function_name(self.function)}"
        if self.file:
            return self.file.as_posix() + (f" at {self.git}" if self.git else "")
        return f"column {self.column}" if self.column else "prompt text"


class ToolResult(Settings):
    column: str | None = None
    text: str | None = None
    function: Function = None

    @model_validator(mode="before")
    @classmethod
    def _one_form(cls, data: Any) -> Any:
        if callable(data):
            return {"function": data}
        if not isinstance(data, Mapping) or sum(value is not None for value in data.values()) != 1:
            raise ValueError('give exactly one of {column: status}, {text: ...} or {function: "mocks:find"}.')
        return data


class Conversation(Settings):
    turns: str | None = None
    """The column of the user's later messages."""
    user: str | None = None
    """Or else the persona from which ``model`` plays the user."""
    model: Model | None = None
    max_turns: Count = 6

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.turns) == bool(self.user):
            raise ValueError('give exactly one of {turns: COLUMN} or {user: "You are {{persona}}."}.')
        for key in ("model", "max_turns"):
            if self.turns and key in self.model_fields_set:
                raise BadKey(key, "this is for a model that plays the `user`. With `turns`, remove it.")
        return self


def expanded(side: Any, name: str | None = None) -> dict[str, Any]:
    """The candidates that one entry of the file stands for. ``name`` is its key under ``candidates``.

    With lists, they are every file on every model, each named by what sets it apart, as in "v2 on small".
    """
    if not is_grid(side):
        return {"candidate" if name is None else name: side}
    files, models = _listed(side.get("file")), _listed(side.get("model"))
    if not files or not models:
        raise BadKey("candidate", "a list of files or models is empty. Name at least one.")
    paths = list(map(str, files))
    prompts = _labels([Path(path).stem for path in paths], paths)
    settings = [model if isinstance(model, Mapping) else {"name": model} for model in models]
    names = [str(model.get("name")) for model in settings]
    own = [
        ", ".join(f"{k} {v}" for k, v in m.items() if any(o.get(k) != v for o in settings)) for m in settings
    ]
    endings = _labels([name.split("/")[-1] for name in names], names, own)
    found = {}
    for file, prompt in zip(files, prompts, strict=True):
        for model, ending in zip(models, endings, strict=True):
            label = " ".join(filter(None, [name, " on ".join(filter(None, [prompt, ending]))]))
            found[label or "candidate"] = {**side, "file": file, "model": model}
    return found


def is_grid(side: Any) -> bool:
    return isinstance(side, Mapping) and any(isinstance(side.get(key), list) for key in ("file", "model"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _labels(*choices: list[str]) -> list[str]:
    """The first choice that tells the items apart. A lone item needs no label."""
    for names in choices:
        if len(set(names)) == len(names):
            return names if len(names) > 1 else [""]
    raise BadKey("candidate", "a list names the same file or model twice. Remove one.")
