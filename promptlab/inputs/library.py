"""Dimensions that proved useful, kept for other experiments."""

import os
from collections.abc import Iterable
from pathlib import Path

import click

from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError
from promptlab.files import StrPath
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.editing import rewrite
from promptlab.inputs.settings import VERSION, Versioned


class _Library(Versioned):
    dimensions: tuple[Dimension, ...] = ()


def library_path() -> Path:
    return Path(
        os.environ.get("PROMPTLAB_DIMENSIONS") or Path(click.get_app_dir("promptlab"), "dimensions.yaml")
    )


def saved_dimensions(path: StrPath | None = None) -> list[Dimension]:
    """The dimensions in a library file, by default the user's own."""
    file = Path(path or library_path())
    if path is None and not file.exists():
        return []
    document = parse_yaml(read_text(file), str(file), round_trip=True)
    return list(_Library.parse(document or {}, str(file)).dimensions)


def save_dimensions(dimensions: Iterable[Dimension], path: StrPath | None = None) -> Path:
    """Add dimensions to a library file. One with the same id is replaced."""
    file = Path(path or library_path())
    kept = {dimension.id: dimension for dimension in (saved_dimensions(file) if file.exists() else [])}
    for dimension in dimensions:
        if dimension.rule and callable(dimension.rule.function):
            raise PromptlabError(f'To save "{dimension.id}", name its function as "module:name".')
        kept[dimension.id] = dimension.model_copy(update={"why": ""})
    changes = {"version": VERSION, "dimensions": list(kept.values())}
    rewrite(file, read_text(file) if file.exists() else "", changes, lambda d: _Library.parse(d, str(file)))
    return file
