"""Blocks as HTML: a fragment for a notebook, or a whole file that needs no network."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from promptlab.redaction import redact_data
from promptlab.report.page import Block


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("promptlab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["kind"] = lambda value: type(value).__name__
    return environment


def fragment(blocks: Sequence[Block]) -> str:
    return _render("fragment.html", blocks=blocks)


def document(title: str, blocks: Sequence[Block]) -> str:
    script = _environment().get_template("search.js").render()
    # The page may run this one script and fetch nothing, whatever the answers in it say.
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _render("document.html", title=title, blocks=blocks, script=script, allowed=allowed)


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(redact_data(values))
