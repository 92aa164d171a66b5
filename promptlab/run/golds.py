"""The gold rules that a set of cases allows."""

import re
from collections.abc import Collection

from promptlab.cases.cells import Frame, as_text
from promptlab.graders.gold import gold_value
from promptlab.graders.reading import count_words, is_number, label_key
from promptlab.inputs.dimensions import Dimension, Rule

_WORDS_IN_A_LABEL = 4
_NUMBERS_AS_LABELS = 5
_SUGGESTED = {
    "label": ("label", "Gives the right label.", "a few labels"),
    "fields": ("fields", "Gets every field right.", "JSON objects"),
    "number": ("number", "Ends on the right number.", "numbers"),
    "tool_calls": ("tool_selection", "Makes the expected tool calls.", "tool calls"),
}


def gold_dimensions(cases: Frame, answers: Collection[str | None]) -> list[Dimension]:
    """``answers`` names the columns that are under test, and so are no gold."""
    found = {}
    for column in cases.columns:
        if column != "reference" and (column in answers or not re.search("(?i)call|expected.?tool", column)):
            continue
        condition = _condition([as_text(cell) for cell in cases[column]])
        if condition == "tool_calls" or (condition and column == "reference"):
            name, description, held = _SUGGESTED[condition]
            rule, why = {condition: f"{{{{{column}}}}}"}, f"The cases expect {held}, which code can check."
            found[name] = Dimension(
                id=name, description=description, grader="rule", rule=Rule.parse(rule, name), why=why
            )
    return list(found.values())


def _condition(texts: list[str]) -> str | None:
    def all_are(condition: str) -> bool:
        return all(gold_value(condition, text) is not None for text in texts)

    # An extracted person has a name too.
    if all_are("tool_calls") and any(re.search("""["'](arguments|args)["']""", text) for text in texts):
        return "tool_calls"
    if all_are("fields"):
        return "fields"
    labels = set(map(label_key, texts))
    few = 1 < len(labels) <= len(texts) / 2 and "" not in labels
    if all(map(is_number, texts)) and not (few and len(labels) <= _NUMBERS_AS_LABELS):
        return "number"
    if few and all(count_words(label) <= _WORDS_IN_A_LABEL for label in labels):
        return "label"
    return None
