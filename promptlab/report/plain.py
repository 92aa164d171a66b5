"""Results as text: for a terminal, a pull request, a spreadsheet or a CI dashboard."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

import pandas as pd

from promptlab.cases.cells import as_text
from promptlab.errors import without_ci_commands
from promptlab.redaction import redact_data
from promptlab.report.page import Banner, Block, Cards, Diff, Facts, Heading, Quote, Table, Text

_WIDTH, _EXCERPT = 110, 400
# Escape sequences could redraw a terminal, and direction marks could reorder a verdict. XML bars the rest.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@<!-- -->", "://": ":<!-- -->//"}

JUnitCase = tuple[str, str | None, str]
"""A name; "failure", "error" or None for a pass; and a message."""
JUNIT_KINDS = {0: None, 1: "error", 2: "failure", 3: "failure"}
"""By exit code."""


def terminal(blocks: Sequence[Block]) -> str:
    parts = [_terminal(block) for block in _as_text(blocks)]
    return without_ci_commands("\n".join(filter(None, parts)).strip("\n"))


def markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_markdown, _as_text(blocks)))) + "\n"


def _as_text(blocks: Sequence[Block]) -> Iterator[Block]:
    """The blocks with no secret in them, and with cards as lists of excerpts."""
    for block in redact_data(blocks):
        if not isinstance(block, Cards):
            yield block
            continue
        for card in block.cards:
            tags = ", ".join(f"{badge} {name}".strip() for badge, name in card.tags)
            fields = [(label, _excerpt(text)) for label, text in [*card.given, *card.sides, *card.notes]]
            yield Facts(fields, f"{card.title} ({tags})")
        yield Text(block.rest)


def _terminal(block: Block) -> str:
    match block:
        case Banner(badge, sentence):
            return _wrapped(f"{badge}: {sentence}")
        case Heading(text):
            return f"\n{_line(text)}\n" + "-" * min(width(_line(text)), _WIDTH)
        case Text(text, tone):
            return _wrapped(f"! {text}" if tone == "warning" else text)
        case Table(header, rows):
            columns = [_padded(column) for column in zip(header, *rows, strict=True)]
            lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
            return "\n".join(["", *lines, ""])
        case Facts(items, title):
            lines = [_wrapped(f"{label}: {text}", "    " if title else "") for label, text in items]
            return "\n".join([_wrapped(f"* {title}"), *lines] if title else lines)
        case Quote(label, text):
            return f"{_line(label)}:\n{textwrap.indent(_printable(text), '  | ')}"
        case Diff(spans):
            marks = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
            return _printable("".join(marks[change].format(text) for change, text in spans))
    return ""


def _markdown(block: Block) -> str:
    match block:
        case Banner(badge, sentence):
            return f"**{badge}**: {_escaped(sentence)}"
        case Heading(text):
            return f"### {_escaped(text)}"
        case Text(text, tone):
            return f"> {_escaped(text)}" if tone == "warning" else _escaped(text)
        case Table(header, rows):
            lines = [" | ".join(_escaped(str(cell)) for cell in row) for row in [header, *rows]]
            lines.insert(1, " | ".join(["---"] * len(header)))
            return "\n".join(f"| {line} |" for line in lines)
        case Facts(items, title):
            listed = "\n".join(f"- **{_escaped(label)}:** {_escaped(text)}" for label, text in items)
            return f"**{_escaped(title)}**\n\n{listed}" if title else listed
    return textwrap.indent(terminal([block]), "    ")


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _padded(column: Sequence[object]) -> list[str]:
    cells = [_line(str(cell)) for cell in column]
    widest = max(map(width, cells))
    return [cell + " " * (widest - width(cell)) for cell in cells]


def _excerpt(text: str) -> str:
    return f"{text[:_EXCERPT]}…" if len(text) > _EXCERPT else text.strip() or "(empty)"


def _line(text: str) -> str:
    # On one line, so that no answer can start a line that CI would take as a command.
    return _printable(" ".join(text.split()))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        _line(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _escaped(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", _line(text))
    for sign, entity in _ENTITIES.items():
        text = text.replace(sign, entity)
    # GitHub makes a link of an address that has no scheme, too.
    return re.sub(r"(?i)(?<=www)\.", "<!-- -->.", text)


def csv_text(frame: pd.DataFrame) -> str:
    """With a byte-order mark, without which Excel misreads UTF-8."""
    header, rows = redact_data((frame.columns.tolist(), frame.to_numpy(object).tolist()))
    hidden = pd.DataFrame(rows, columns=header, dtype=object)
    return "\ufeff" + hidden.map(_inert).rename(columns=_inert).to_csv(index=False)


def _inert(cell: object) -> object:
    if isinstance(cell, list | dict):
        cell = as_text(cell)
    # A leading apostrophe keeps a spreadsheet from running the cell as a formula.
    runs = isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r"))
    return f"'{cell}" if runs else cell


def junit_text(suite: str, cases: Sequence[JUnitCase]) -> str:
    kinds = [kind for _, kind, _ in cases]
    root = ElementTree.Element("testsuites")
    element = ElementTree.SubElement(root, "testsuite", name=suite, tests=str(len(cases)))
    element.attrib |= {"failures": str(kinds.count("failure")), "errors": str(kinds.count("error"))}
    for name, kind, message in redact_data(cases):
        case = ElementTree.SubElement(element, "testcase", classname=suite, name=_printable(name))
        text = _printable(message)
        ElementTree.SubElement(case, kind or "system-out", {"message": text} if kind else {}).text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
