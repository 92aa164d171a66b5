"""Where one side's answers come from."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from promptlab.cases.text import read_text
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
        if self.model and self.file is None and self.text is None:
            raise BadKey(
                "model", "only a prompt is sent to a model. Remove it, or give a `file` or a `text`."
            )
        return self

    def prompt(self, folder: Path) -> str | None:
        """The prompt's text, or None if the answers come from a column or a function."""
        return self.text if self.file is None else read_text(folder / self.file)

    def __str__(self) -> str:
        if self.function is not None:
            return f"function {function_name(self.function)}"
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
