"""Prompts that would run, but probably not as their author means."""

import re
from collections.abc import Iterator, Mapping

import pandas as pd

from promptlab.inputs.prompts import placeholders
from promptlab.inputs.roles import named_like
from promptlab.inputs.tables import find_column

_SINGLE_BRACES = re.compile(r"(?<!\{)\{([^{}\n]{1,100})\}(?!\})")


def prompt_warnings(sides: Mapping[str, str | None], cases: pd.DataFrame) -> Iterator[str]:
    """``sides`` has each side's prompt, or None where its answers come from elsewhere."""
    prompts, roles = {name: text for name, text in sides.items() if text is not None}, cases.attrs["roles"]
    placed = {
        side: {find_column(cases, name) for name in placeholders(text)} for side, text in prompts.items()
    }
    blind = [side for side in prompts if not placed[side] & {"context", roles.get("context", "context")}]
    # A baseline alone may lack it on purpose: adding the context can be the very change under test.
    if "context" in cases and blind and (len(blind) == len(prompts) or blind != ["baseline"]):
        whose = "no prompt places" if len(blind) == len(prompts) else f"the {blind[-1]} prompt does not place"
        yield f"The cases have a context that {whose}, so the model does not see it. Add {{{{context}}}}."
    for side, text in prompts.items():
        for column in sorted(filter(None, placed[side])):
            if column == roles.get("reference") or (column != "target" and named_like("reference", column)):
                yield f'The {side} prompt places "{column}", which looks like the answer that is expected.'
        for name in dict.fromkeys(_SINGLE_BRACES.findall(text)):
            if name.strip()[:1].isalnum() and find_column(cases, name):
                yield f"The {side} prompt sends {{{name}}} as it stands. To fill it in, write {{{{{name}}}}}."
    if len(prompts) == len(sides) > 1 and len(set(prompts.values())) == 1:
        yield "The prompts are the same, so both sides get the same answers."
