"""Messages are written for files and commands. In a widget they name the control instead."""

import re

from promptlab.report.page import Block, Text

# The place of a value that was refused before it was saved. A fault in the file itself has a line number.
PLACE = re.compile(r"^(?:.*?\.ya?ml|Rule|Dimension)(?:, [\w.\[\] ]+)?: ")

_CONTROLS = {
    r"`judge: \{name: ([^}]+)\}`": r"\1 in “Judge”",
    r"One line adds them: ": "To add them, type ",
    r"another `judge`": "another “Judge”",
    r'`columns: \{(input|reference|context): ""\}`': r"“(none)” under “\1 column”",
    r"`columns: \{(input|reference|context): (?:NAME|\.\.\.)\}`": r"“\1 column”",
    r"`columns: \{(input|reference|context): ([^}]+)\}`": r"“\2” under “\1 column”",
    r"`case_system: (\w+)`": r"“The cases' own system messages” to “\1”",
    r"Set the judge's `verdict: probability`": "Under “The judge gives”, choose the odds",
    r"`verdict: reason`": "verdict to “A reason, then a choice”",
    r"`grader: (\w+)`": r"the “\1” button",
    r"Add a `rule`": "Press “rule”",
    r"List `dimensions`": "Tick or untick dimensions",
    r"list `dimensions`": "untick it",
    r"remove `held_back`": "untick “Hold some cases back”",
    r"input_cost_per_token and output_cost_per_token": "“$ per million in” and “$ per million out”",
    r"\bmax_cost\b": "“Stop at this cost”",
    r"\bmax_calls\b": "“Stop after this many calls”",
    r"\bapi_key_env\b": "“Variable that holds its key”",
    r"\bapi_base\b": "“Address”",
    r"\bmin_mean\b": "“Block a mean below”",
    r"\bmax_ks\b": "“Review a KS above”",
    r"\bmax_std_increase\b": "“Review if the spread grows by”",
    r"--refresh \(in Python, refresh=True\)": "“Fetch everything again”",
    r"`promptlab accept`": "“Accept as the baseline”",
    r', or use \{text: ""\} for no prompt': "",
}


def with_controls_in(block: Block) -> Block:
    """Warnings and asides are ours. Any other text may be the user's, and stays as it is."""
    if isinstance(block, Text) and block.tone != "plain":
        return Text(with_controls(block.text), block.tone)
    return block


def with_controls(message: str) -> str:
    for pattern, control in _CONTROLS.items():
        message = re.sub(pattern, control, message)
    return re.sub(r"(?<=“)(input|reference|context)(?= column”)", lambda role: role[0].capitalize(), message)
