"""YAML, for experiment files and case files alike."""

import json
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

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
        _Inspector(name, keep_text).measure(root, 1)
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
    line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
    where = f"{name} line {line + 1}"
    if isinstance(error, DuplicateKeyError):
        return PromptlabError(f"{where}: {problem.partition(' with value')[0]}. Keep one of the two.")
    remedy = next(remedy for sign, remedy in _REMEDIES.items() if re.search(sign, problem))
    if re.search(
        "[:-]\u00a0|^ *\u00a0", "\n".join(text.split("\n")[max(line - 1, 0) : line + 1]), re.MULTILINE
    ):
        remedy = "A no-break space, as copied from a web page, is on or above this line. Type a plain space."
    elif re.search(r"\{.*[，：]", "".join(text.split("\n")[line : line + 1])):
        remedy = 'Between braces, write "," and ": " in place of the full-width "，" and "：".'
    start = f", in the part that starts on line {opened.line + 1}" if opened and opened.line != line else ""
    return PromptlabError(f"{where}: not valid YAML ({problem}{start}). {remedy}")


class _Inspector:
    """Walks a document before it is built, while each alias is still a single node."""

    def __init__(self, name: str, keep_text: bool) -> None:
        self.name = name
        self.keep_text = keep_text
        self.measured: dict[int, tuple[int, int]] = {}

    def measure(self, node: Node, depth: int) -> tuple[int, int]:
        """The size and the height of a node with its aliases expanded."""
        where = f"{self.name} line {node.start_mark.line + 1}"
        if isinstance(node, ScalarNode):
            self._retag(node)
            return _VALUE_COST + len(node.value), 1
        if id(node) not in self.measured and depth <= MAX_DEPTH:
            parts = [self.measure(child, depth + 1) for child in self._children(node, where)]
            size = _VALUE_COST + sum(size for size, _ in parts)
            self.measured[id(node)] = size, 1 + max((height for _, height in parts), default=0)
        size, height = self.measured.get(id(node), (0, 1))
        if depth + height - 1 > MAX_DEPTH:
            raise too_deep(where)
        if size > MAX_EXPANDED_CHARS:
            raise PromptlabError(
                f"{where}: aliases expand to over {MAX_EXPANDED_CHARS:,} characters. Use fewer of them."
            )
        return size, height

    @staticmethod
    def _children(node: Node, where: str) -> list[Node]:
        if not isinstance(node, MappingNode):
            return list(node.value)
        if not all(isinstance(key, ScalarNode) for key, _ in node.value):
            raise PromptlabError(f'{where}: a key must be text. Put text that starts with "{{{{" in quotes.')
        return [child for pair in node.value for child in pair]

    def _retag(self, node: ScalarNode) -> None:
        kind = str(node.tag).removeprefix(_TAG)
        respelled = self.keep_text and kind in ("int", "float", "bool") and not _survives(node.value)
        # "value" is YAML's name for a bare "=".
        if respelled or kind in ("timestamp", "value"):
            node.tag = _TAG + "str"


def _survives(spelling: str) -> bool:
    try:
        return json.dumps(json.loads(spelling)) == spelling
    except ValueError:
        return False
