"""promptfoo's tests: variables that are shared, listed or kept in files become one row for each case."""

import glob
import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from promptlab.cases.cells import Frame, as_text, dig, structured
from promptlab.cases.records import from_records
from promptlab.cases.tables import place, read_table
from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError

_FILE = "file://"
_CONFIG = re.compile(r"""defaultTest|scenarios|file://|tests"?:[\s\["'-]*\S+\.\w+""")
_NEEDS_RUNNING = (".js", ".cjs", ".mjs", ".ts", ".py", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
_MOST_CASES = 100_000


class Tests:
    """Files are looked for in ``folders``, and never outside them: their text goes to a provider."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = [folder.resolve() for folder in folders]

    def from_config(self, path: Path) -> Frame | None:
        """The tests of a configuration that does more than list them."""
        if path.suffix.lower() not in (".yaml", ".yml") and not path.name.startswith("promptfooconfig"):
            return None
        text, where = read_text(path), str(path)
        config = parse_yaml(text, where, keep_text=True) if _CONFIG.search(text) else None
        if not dig(config, "tests") and not dig(config, "scenarios.0.config"):
            return None
        (default,) = self._objects(dig(config, "defaultTest"), where) or [{}]
        layers = [[test] for test in self._tests(dig(config, "tests"), where)]
        for scenario in self._objects(dig(config, "scenarios"), where):
            tests = self._tests(scenario.get("tests"), where) or [{}]
            layers += map(list, product(self._objects(scenario.get("config"), where), tests))
        rows = []
        for parts in layers:
            row = {key: value for part in [default, *parts] for key, value in part.items()}
            shared = [found for part in [default, *parts] for found in self._objects(part.get("vars"), where)]
            rows.append(row | {"vars": shared} if shared else row)
        return from_records(rows, range(1, len(rows) + 1), where, "test")

    def _tests(self, given: Any, where: str) -> list[dict[str, Any]]:
        tests = []
        for item in given if isinstance(given, list) else filter(None, [given]):
            if isinstance(item, dict):
                tests.append(item)
                continue
            for path in self._paths(str(item), where):
                for row in _rows(read_table(path, ["vars"])):
                    own = {k: v for k, v in row.items() if k.startswith("__") or k == "assert"}
                    variables = {key: value for key, value in row.items() if key not in own}
                    tests.append(row if "vars" in row else own | {"vars": variables})
        return tests

    def _objects(self, given: Any, where: str) -> list[dict[str, Any]]:
        """An object, a list of them, or the files that hold them."""
        given = structured(given)
        if isinstance(given, list):
            return [found for item in given for found in self._objects(item, where)]
        if not given or isinstance(given, dict):
            return [given] if given else []
        held = [self._content(path) for path in self._paths(str(given), where)]
        if not all(isinstance(value, dict | list) for value in held):
            raise PromptlabError(f'{where}: "{given}" holds no variables. Write them as `name: value`.')
        return self._objects(held, where)

    def expanded(self, table: Frame, *, sheet: bool) -> Frame:
        """In a ``sheet`` each cell is a variable. Other tables have theirs under ``vars``."""
        nested = "vars" in table and any(
            isinstance(structured(c), dict | list) or _is_file(c) for c in table["vars"]
        )
        if not nested and not (sheet and any(map(_is_relative, table.to_numpy().flat))):
            return table
        rows, numbers = [], []
        for index, row in zip(table.index, _rows(table), strict=True):
            where = place(table, index)
            parts = self._objects(row["vars"], where) if nested else [row]
            variables = {name: value for part in parts for name, value in part.items()}
            whole = not nested or dig(structured(row.get("options")), "disableVarExpansion")
            for case in self._combinations(variables, where, whole=bool(whole)):
                rows.append(row | {"vars": _resolved(case)} if nested else case)
                numbers.append(index)
                if len(rows) > len(table) + _MOST_CASES:
                    raise PromptlabError(f"{where}: its lists make over {_MOST_CASES:,} cases. Shorten them.")
        return from_records(rows, numbers, table.provenance.source, table.provenance.unit)

    def _combinations(
        self, variables: dict[str, Any], where: str, *, whole: bool
    ) -> Iterator[dict[str, Any]]:
        options = []
        for value in variables.values():
            listed = isinstance(value, list) and isinstance(dig(value, "0"), str) and not whole
            values: list[Any] = []
            for item in value if listed else [value]:
                values += map(self._content, self._paths(item, where)) if _is_file(item) else [item]
            options.append(values)
        return (dict(zip(variables, values, strict=True)) for values in product(*options))

    def _paths(self, name: str, where: str) -> list[Path]:
        pattern = name.removeprefix(_FILE)
        if pattern.split(":")[0].lower().endswith(_NEEDS_RUNNING):
            raise PromptlabError(f'{where}: "{name}" is code or media, which is not read. Save it as text.')
        for folder in self._folders:
            names = sorted(glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
            paths = [(folder / found).resolve() for found in names]
            if not all(map(self._may_read, paths)):
                raise PromptlabError(
                    f'{where}: "{name}" is hidden, or outside the folders of the cases and the experiment. '
                    "Copy it into one of them."
                )
            if paths:
                return paths
        raise PromptlabError(f'{where}: no file matches "{name}". Give its path from the file of cases.')

    def _may_read(self, path: Path) -> bool:
        ways = [Path(os.path.relpath(path, folder)).parts for folder in self._folders]
        return any(not any(part.startswith(".") for part in parts) for parts in ways)

    @staticmethod
    def _content(path: Path) -> Any:
        text = read_text(path)
        if path.suffix.lower() in (".yaml", ".yml"):
            return parse_yaml(text, str(path), keep_text=True)
        return structured(text) if path.suffix.lower() == ".json" else text.strip()


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FILE)


def _is_relative(value: Any) -> bool:
    """Any sheet may note a source as file:///…, but only promptfoo has addresses with no root."""
    return _is_file(value) and not value.startswith(f"{_FILE}/")


def _rows(table: Frame) -> list[dict[str, Any]]:
    return [dict(zip(table.columns, cells, strict=True)) for cells in table.to_numpy()]


def _resolved(variables: dict[str, Any]) -> dict[str, Any]:
    """One variable may quote another."""

    def quoted(found: re.Match[str]) -> str:
        return as_text(variables.get(found[1], found[0]))

    return {
        k: re.sub(r"\{\{\s*(\w+)\s*\}\}", quoted, v) if isinstance(v, str) else v
        for k, v in variables.items()
    }
