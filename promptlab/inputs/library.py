"""Dimensions that proved useful, kept for other experiments."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import click

from promptlab.files import StrPath
from promptlab.inputs.dimensions import Dimension
from promptlab.inputs.editing import write_yaml
from promptlab.inputs.schema import Settings
from promptlab.inputs.text import read_text
from promptlab.inputs.yaml_file import parse_yaml


class _Library(Settings):
    version: Literal[1] = 1
    dimensions: tuple[Dimension, ...] = ()


def library_path() -> Path:
    return Path(
        os.environ.get("PROMPTLAB_DIMENSIONS") or Path(click.get_app_dir("promptlab"), "dimensions.yaml")
    )


def saved_dimensions(path: StrPath | None = None) -> list[Dimension]:
    """The dimensions in a library file, by default the user's own."""
    if path is None and not library_path().exists():
        return []
    file = Path(path or library_path())
    return list(
        _Library.parse(parse_yaml(read_text(file), str(file), round_trip=True) or {}, str(file)).dimensions
    )


def save_dimensions(dimensions: Iterable[Dimension], path: StrPath | None = None) -> Path:
    """Add dimensions to a library file. One with the same id is replaced."""
    file = Path(path or library_path())
    kept = {
        dimension.id: dimension
        for dimension in [*(saved_dimensions(file) if file.exists() else []), *dimensions]
    }
    entries = [dimension.model_copy(update={"why": ""}).written() for dimension in kept.values()]
    write_yaml(file, {"version": 1, "dimensions": entries})
    return file
