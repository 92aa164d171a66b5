"""Results for other programs: spreadsheets and CI dashboards."""

from collections.abc import Sequence
from xml.etree import ElementTree

import pandas as pd

from promptlab.inputs.cells import as_text
from promptlab.redaction import redact_data
from promptlab.report.plain import printable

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
