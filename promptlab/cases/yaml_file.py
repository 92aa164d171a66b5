"""YAML, for experiment files and case files alike."""

import json
import re
from typing import Any

from promptlab.cases.cells import MAX_DEPTH, too_deep
from promptlab.errors import PromptlabError

MAX_YAML_CHARS = 10_000_000
MAX_EXPANDED_CHARS = 50_000_000

_TAG = "tag:yaml.org,2002:"
# Each value counts as this many characters besides its text, so that empty ones cannot multiply freely.
_VALUE_COST = 10
_REMEDIES = {
    r"'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove any Markdown code fence, and put text that starts with ` in quotes.",
    "escape": "Put text with backslashes in single quotes, or write paths with /.",
    "another document": 'Remove the "---" that starts a second document.',
    "tag|alias": 'Put text that starts with "!" or "*" in quotes.',
    "": 'Check the indentation, close any open quote or bracket, and put text that holds ": " in quotes.',
}


def parse_yaml(text: str, name: str, *, round_trip: bool = False, keep_text: bool = False) -> Any:
    """The value of a YAML document, or None for an empty one. Dates, `yes` and `no` are text.

    `round_trip` keeps comments, quotes and line numbers. With `keep_text`, a value that would be
    spelled differently as a number or a boolean, such as `007` or `1.10`, stays text.
    """
    from ruamel.yaml import YAML
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.error import YAMLError

    if len(text) > MAX_YAML_CHARS:
        raise PromptlabError(
            f"{name}: YAML is limited to {MAX_YAML_CHARS:,} characters. Keep this much data as JSON Lines."
        )
    yaml = YAML(typ="rt" if round_trip else "safe", pure=True)
    yaml.preserve_quotes = True
    yaml.max_depth = MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        _inspect(root, name, keep_text, {})
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError as error:
        raise too_deep(f"{name} line {error.problem_mark.line + 1}") from error
    except (YAMLError, ValueError, KeyError, AssertionError) as error:
        # The library raises the last three for a value that contradicts its tag, or an unknown version.
        raise _explain(error, text, name) from error


def _explain(error: Exception, text: str, name: str) -> PromptlabError:
    mark = getattr(error, "problem_mark", None)
    opened = getattr(error, "context_mark", None)
    problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
    # The library quotes the values of two equal keys, such as 1 and 01, and a value may be a secret.
    problem = problem.partition(" with value")[0]
    line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
    where = f"{name} line {line + 1}"
    nearby = text.split("\n")[max(line - 1, 0) : line + 1]
    remedy = next(remedy for sign, remedy in _REMEDIES.items() if re.search(sign, problem))
    if re.search("[:-]\u00a0|^ *\u00a0", "\n".join(nearby), re.MULTILINE):
        remedy = "A no-break space, as copied from a web page, is on or above this line. Type a plain space."
    elif re.search(r"\{.*[，：]", "".join(nearby[-1:])):
        remedy = 'Between braces, write "," and ": " in place of the full-width "，" and "：".'
    start = f", in the part that starts on line {opened.line + 1}" if opened and opened.line != line else ""
    return PromptlabError(f"{where}: not valid YAML ({problem}{start}). {remedy}")


def _inspect(node: Any, name: str, keep_text: bool, seen: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Check a node before it is built, and give its size and height with its aliases expanded."""
    if node.id == "scalar":
        kind = str(node.tag).removeprefix(_TAG)
        respelled = keep_text and kind in ("int", "float", "bool") and not _survives(node.value)
        # "value" is YAML's name for a bare "=".
        if respelled or kind in ("timestamp", "value"):
            node.tag = _TAG + "str"
        return _VALUE_COST + len(node.value), 1
    if id(node) in seen:
        return seen[id(node)]
    # A node that is met again before it is measured holds itself, and so has no end.
    seen[id(node)] = 0, MAX_DEPTH
    where = f"{name} line {node.start_mark.line + 1}"
    children = node.value
    if node.id == "mapping":
        _check_keys([key for key, _ in node.value], name)
        children = [child for pair in node.value for child in pair]
    parts = [_inspect(child, name, keep_text, seen) for child in children]
    size = _VALUE_COST + sum(size for size, _ in parts)
    height = 1 + max((height for _, height in parts), default=0)
    if height > MAX_DEPTH:
        raise too_deep(where)
    if size > MAX_EXPANDED_CHARS:
        raise PromptlabError(
            f"{where}: aliases expand to over {MAX_EXPANDED_CHARS:,} characters. Use fewer of them."
        )
    seen[id(node)] = size, height
    return size, height


def _check_keys(keys: list[Any], name: str) -> None:
    """The library lets a repeated key through where the mapping also has a merge, and keeps the last."""
    seen = set()
    for key in keys:
        where = f"{name} line {key.start_mark.line + 1}"
        if key.id != "scalar":
            raise PromptlabError(f'{where}: a key must be text. Put text that starts with "{{{{" in quotes.')
        if key.value in seen:
            raise PromptlabError(f'{where}: found duplicate key "{key.value}". Keep one of the two.')
        seen.add(key.value)


def _survives(spelling: str) -> bool:
    try:
        return json.dumps(json.loads(spelling)) == spelling
    except ValueError:
        return False
