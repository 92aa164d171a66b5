"""Where one side's answers come from."""

import os
import re
import subprocess
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from promptlab.cases.text import decode, read_text
from promptlab.errors import PromptlabError
from promptlab.inputs.schema import BadKey, Settings
from promptlab.inputs.settings import Count, Model

_SOURCE_FORMS = '{file: prompts/v1.md}, {text: ...}, {column: answer} or {function: "app:answer"}'


def function_name(function: Any) -> str:
    """Never its repr, which for a partial or an object may show a key."""
    if isinstance(function, str):
        return function
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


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
        return {"file": data} if isinstance(data, Path) else {"function": data} if callable(data) else data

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
            return f"function {function_name(self.function)}"
        if self.file and self.git:
            return f"{self.file.as_posix()} at {self.git}"
        return (
            self.file.as_posix() if self.file else f"column {self.column}" if self.column else "prompt text"
        )


def is_grid(side: Any) -> bool:
    return isinstance(side, Mapping) and any(isinstance(side.get(key), list) for key in ("file", "model"))


def grid(side: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every file with every model, each named by what sets it apart, as in "v2 on small"."""
    files, models = (
        side[key] if isinstance(side.get(key), list) else [side.get(key)] for key in ("file", "model")
    )
    if not files or not models:
        raise BadKey("candidate", "a list of files or models is empty. Name at least one.")
    prompts = _first_distinct([[Path(str(file)).stem for file in files], [str(file) for file in files]])
    settings = [model if isinstance(model, Mapping) else {"name": model} for model in models]
    names = [str(model.get("name")) for model in settings]
    own = [
        ", ".join(f"{k} {v}" for k, v in m.items() if any(o.get(k) != v for o in settings)) for m in settings
    ]
    endings = _first_distinct([[name.split("/")[-1] for name in names], names, own])
    found = {}
    for (file, prompt), (model, ending) in product(
        zip(files, prompts, strict=True), zip(models, endings, strict=True)
    ):
        parts = [prompt if len(files) > 1 else "", ending if len(models) > 1 else ""]
        name = " ".join(filter(None, [prefix, " on ".join(filter(None, parts))]))
        found[name or "candidate"] = {**side, "file": file, "model": model}
    return found


def _first_distinct(choices: list[list[str]]) -> list[str]:
    for names in choices:
        if len(set(names)) == len(names):
            return names
    raise BadKey("candidate", "a list names the same file or model twice. Remove one.")
