"""Asking for an edit of a prompt, and refusing one that changes its shape or learns the cases by heart."""

import re
from collections import Counter
from collections.abc import Sequence

from promptlab.errors import PromptlabError, listing
from promptlab.inputs.prompts import Case, Template, placeholders
from promptlab.models.replies import StrictReply
from promptlab.models.request import Request
from promptlab.run.rubric import Rubric
from promptlab.run.setup import Setup
from promptlab.workflows.writing import Sections, request

_COPIED, _SHORTEST = 40, 5
_REWRITE = """The prompt gave the faulty answers in the examples. Make one small edit to it: add, reword or \
remove a sentence or two, so that new inputs get better answers. Aim at {aim}
State a general rule, and copy no input or answer from the examples. Keep the intent, and every other line, \
message and placeholder exactly as it is.{placed}
Reply with one JSON object: the reason in one sentence, and then the whole prompt after your edit.
{{"reason": "...", "prompt": "..."}}"""


class Rewrite(StrictReply):
    reason: str = ""
    prompt: str


def rewrite_request(rubric: Rubric, prompt: str, examples: Sections, aim: str, number: int) -> Request:
    qualities = "\n".join(f"{d.id}: {d.description or d.rule or d.measure}" for d in rubric.dimensions)
    intent = rubric.setup.experiment.intent
    material = [*examples, ("qualities_to_keep", qualities), ("intent", intent), ("prompt", prompt)]
    # A small model takes a line with a placeholder for the end of the prompt, and leaves it out.
    lines = "\n".join(line for line in prompt.splitlines() if "{{" in line)
    ask = _REWRITE.format(aim=aim, placed=f" Your prompt must still hold:\n{lines}" if lines else "")
    return request(rubric.setup.judge.model, material, ask, Rewrite, number)


def refusal(setup: Setup, old: str, new: str, cases: Sequence[Case]) -> str:
    """Why this edit may not be tried, or "". ``cases`` are those that its author may have seen."""
    if not new.strip() or new.split() == old.split():
        return "it changes nothing" if new.strip() else "it is empty"
    try:
        if changed := set(placeholders(old)) ^ set(placeholders(new)):
            return f"it adds or drops the placeholder {listing(sorted(changed))}"
        before, after = (Template(text, setup.frame, "the edit").messages(cases[0]) for text in (old, new))
    except PromptlabError as error:
        return str(error)
    # Where there was no prompt, any edit adds a system message.
    if old.strip() and [message["role"] for message in before] != [message["role"] for message in after]:
        return "it changes the messages or their roles"
    return "it copies a case or a reference" if _copies(_words(old), _words(new), cases) else ""


def _copies(old: str, new: str, cases: Sequence[Case]) -> bool:
    texts = Counter(
        _words(text) for case in cases for text in {case.question, case.context, *case.references}
    )
    for text, n in texts.items():
        pieces = [text[start : start + _COPIED] for start in range(len(text) - _COPIED + 1)]
        # One word, or a short text that cases share, is a label, which a prompt may well name.
        if n == 1 and len(text) >= _SHORTEST and not (text.isascii() and text.isalpha()):
            pieces.append(text)
        if any(piece in new and piece not in old for piece in pieces):
            return True
    return False


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
