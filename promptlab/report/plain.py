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
from promptlab.report.page import Banner, Block, Card, Cards, Diff, Facts, Heading, Quote, Table, Text

_WIDTH, _EXCERPT = 110, 400
# Escape sequences could redraw a terminal, and direction marks could reorder a verdict. XML bars the rest.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@<!-- -->", "://": ":<!-- -->//"}


def terminal(blocks: Sequence[Block]) -> str:
    lines = [line for block in redact_data(blocks) for line in _terminal_lines(block)]
    return without_ci_commands("\n".join(lines).strip("\n"))


def markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_markdown, redact_data(blocks)))) + "\n"


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _terminal_lines(block: Block) -> Iterator[str]:
    match block:
        case Banner(badge, sentence):
            yield _wrapped(f"{badge}: {sentence}")
        case Heading(text):
            yield from ("", _line(text), "-" * min(_columns(_line(text)), _WIDTH))
        case Text(text, tone):
            yield _wrapped(f"! {text}" if tone == "warning" else text)
        case Table(header, rows):
            cells = [[_line(str(cell)) for cell in row] for row in [header, *rows]]
            widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]
            padded = [
                [c + " " * (w - _columns(c)) for c, w in zip(row, widths, strict=True)] for row in cells
            ]
            yield from ("", *("  ".join(row).rstrip() for row in padded), "")
        case Facts(items):
            yield from (_wrapped(f"{label}: {text}") for label, text in items)
        case Quote(label, text):
            yield from (f"{_line(label)}:", textwrap.indent(printable(text), "  | "))
        case Diff(spans):
            marks = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}
            yield printable("".join(marks[change].format(text) for change, text in spans))
        case Cards(cards):
            for card in cards:
                yield _wrapped(f"* {_title(card)}")
                yield from (_wrapped(f"{label}: {_excerpt(text)}", "    ") for label, text in _fields(card))
            yield from filter(None, [block.rest])


def _markdown(block: Block) -> str:
    match block:
        case Banner(badge, sentence):
            return f"**{badge}**: {_escaped(sentence)}"
        case Heading(text):
            return f"### {_escaped(text)}"
        case Text(text, tone):
            return f"> {_escaped(text)}" if tone == "warning" else _escaped(text)
        case Table(header, rows):
            lines = [[_escaped(str(cell)) for cell in row] for row in [header, *rows]]
            return "\n".join(
                f"| {' | '.join(row)} |" for row in [lines[0], ["---"] * len(header), *lines[1:]]
            )
        case Facts(items):
            return "\n".join(f"- **{_escaped(label)}:** {_escaped(text)}" for label, text in items)
        case Cards(cards):
            parts = [_markdown_card(card) for card in cards]
            return "\n\n".join(filter(None, [*parts, block.rest]))
        case Quote() | Diff():
            return textwrap.indent(terminal([block]), "    ")
    return ""


def _markdown_card(card: Card) -> str:
    fields = Facts([(label, _excerpt(text)) for label, text in _fields(card)])
    return f"**{_escaped(_title(card))}**\n\n{_markdown(fields)}"


def _title(card: Card) -> str:
    return f"{card.title} ({', '.join(f'{badge} {name}'.strip() for badge, name in card.tags)})"


def _fields(card: Card) -> list[tuple[str, str]]:
    return [*card.given, *card.sides, *card.notes]


def _excerpt(text: str) -> str:
    return f"{text[:_EXCERPT]}…" if len(text) > _EXCERPT else text.strip() or "(empty)"


def _line(text: str) -> str:
    # On one line, so that no answer can start a line that CI would take as a command.
    return printable(" ".join(text.split()))


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        _line(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _escaped(text: str) -> str:
    text = re.sub(
        "|".join(_ENTITIES), lambda found: _ENTITIES[found[0]], _MARKUP.sub(r"\\\g<0>", _line(text))
    )
    # GitHub makes a link of an address that has no scheme, too.
    return re.sub(r"(?i)(?<=www)\.", "<!-- -->.", text)


JUnitCase = tuple[str, str | None, str]
"""A name; "failure", "error" or None for a pass; and a message."""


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
    totals = {"tests": len(cases), "failures": kinds.count("failure"), "errors": kinds.count("error")}
    element = ElementTree.SubElement(
        root, "testsuite", {"name": suite} | {k: str(v) for k, v in totals.items()}
    )
    for name, kind, message in redact_data(cases):
        case = ElementTree.SubElement(element, "testcase", classname=suite, name=printable(name))
        text = printable(message)
        ElementTree.SubElement(case, kind or "system-out", {"message": text} if kind else {}).text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
