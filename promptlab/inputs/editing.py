"""Changing an experiment file without disturbing its comments or layout."""

import io
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from promptlab.cases.text import read_text
from promptlab.cases.yaml_file import parse_yaml
from promptlab.errors import PromptlabError, did_you_mean
from promptlab.files import StrPath, write_atomically
from promptlab.inputs.entries import Entries
from promptlab.inputs.experiment import BASELINE, Experiment
from promptlab.inputs.settings import Settings, plain

_HEADED_KEY = re.compile(r"^((?:(?:#.*)?\n)+)(?=(\w+):)", re.MULTILINE)


def edit(path: StrPath, **changes: Any) -> Experiment:
    """Set keys of the file; None removes one. An edit that would make it invalid writes nothing."""
    file = Path(path)
    return rewrite(file, read_text(file), changes, lambda data: Experiment.from_document(data, file))


def set_prompt(path: StrPath, side: str, text: str) -> Experiment:
    """Put a side's new prompt where that side keeps it: in its own file, or in the experiment."""
    experiment = Experiment.load(path)
    if side not in (sides := [BASELINE, *experiment.contenders]):
        raise PromptlabError(f'{experiment.name} has no side "{side}". {did_you_mean(side, sides)}')
    source = experiment.sources.get(side)
    if source and source.git:
        raise PromptlabError(f"The {side} is {source}, which cannot be edited. Remove its `git` first.")
    changes = Entries(path).write_prompt(experiment, side, text)
    return edit(path, **changes) if changes else experiment


def rewrite[T](path: Path, text: str, changes: Mapping[str, Any], check: Callable[[Any], T]) -> T:
    """Write ``text`` to ``path`` with its top-level keys changed, if ``check`` accepts the result."""
    before = parse_yaml(text, str(path), round_trip=True) or {}
    if not isinstance(before, dict):
        return check(before)
    changes = {key: _as_data(value) for key, value in changes.items()}
    wanted = {k: v for k, v in (plain(before) | changes).items() if k not in changes or v is not None}
    result = check(wanted)
    # The library ties a comment to the value above it, and so would drop or misplace those that head a key.
    # In a "|+" block, though, blank lines are part of the value.
    headings = {} if "|+" in text else {key: lines for lines, key in _HEADED_KEY.findall(text)}
    bare = _HEADED_KEY.sub("", text) if headings else text
    document = _merged(parse_yaml(bare, str(path), round_trip=True), wanted)
    new = re.sub(r"^(\w+):", lambda key: headings.pop(key[1], "") + key[0], _dumped(document), flags=re.M)
    new += "".join(lines for lines in headings.values() if lines.strip())
    if not _reads_as(new, wanted):
        raise PromptlabError(f"{path}: its layout does not allow this edit. Make it in a text editor.")
    write_atomically(path, new)
    return result


def _reads_as(text: str, wanted: Any) -> bool:
    try:
        return bool(plain(parse_yaml(text, "", round_trip=True)) == wanted)
    except PromptlabError:
        return False


def _as_data(value: Any) -> Any:
    if isinstance(value, Settings):
        value = value.written()
    if isinstance(value, Mapping):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_data, value))
    if isinstance(value, PurePath):
        return value.as_posix()
    if not isinstance(value, str | int | float | None):
        raise PromptlabError(f'A file cannot hold a {type(value).__name__}. Name a file or a "module:name".')
    return plain(value)


class _Emitter(RoundTripEmitter):
    def write_post_comment(self, event: Any) -> bool:
        # After "- {a: 1}  # comment" in a list that opens with a comment, the library drops a line break.
        written: bool = super().write_post_comment(event)
        self.no_newline = self.no_newline and not written
        return written


def _dumped(document: Any) -> str:
    yaml, out = YAML(), io.StringIO()
    yaml.Emitter, yaml.width = _Emitter, 10**9
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(document, out)
    return out.getvalue()


def _merged(old: Any, new: Any) -> Any:
    """``new``, reusing the parts of ``old`` that are the same, since those carry the comments."""
    if plain(old) == new and isinstance(old, bool) == isinstance(new, bool):
        return old
    if isinstance(new, dict):
        return _merged_mapping(old if isinstance(old, CommentedMap) else CommentedMap(), new)
    if isinstance(new, list):
        return _merged_list(old if isinstance(old, CommentedSeq) else CommentedSeq(), new)
    if not isinstance(new, str) or new.isprintable():
        return new
    readable = new.replace("\n", "").isprintable() and new == new.lstrip() and not new.endswith("\n\n")
    return LiteralScalarString(new) if readable else DoubleQuotedScalarString(new)


def _merged_mapping(old: CommentedMap, new: dict[str, Any]) -> CommentedMap:
    # A fresh mapping, since an alias may share the old one with another key.
    merged = CommentedMap()
    for key in dict.fromkeys([*(key for key in old if key in new), *new]):
        merged[key] = _merged(old.get(key), new[key])
    _copy_layout(old, merged)
    if any(isinstance(value, LiteralScalarString) for value in merged.values()):
        merged.fa.set_block_style()
    return merged


def _merged_list(old: CommentedSeq, new: list[Any]) -> CommentedSeq:
    def identity(item: Any) -> Any:
        return item.get("id", item) if isinstance(item, dict) else item

    known = list(map(identity, old))
    origins = [known.index(identity(item)) if identity(item) in known else None for item in new]
    merged = CommentedSeq(
        _merged(None if origin is None else deepcopy(old[origin]), item)
        for origin, item in zip(origins, new, strict=True)
    )
    _copy_layout(old, merged)
    merged.ca.items.clear()
    merged.ca.items.update({n: old.ca.items[at] for n, at in enumerate(origins) if at in old.ca.items})
    return merged


def _copy_layout(old: Any, new: Any) -> None:
    new.ca.comment = old.ca.comment
    new.ca.items.update(old.ca.items)
    if old.fa.flow_style():
        new.fa.set_flow_style()
