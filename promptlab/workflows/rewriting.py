"""Asking for an edit of a prompt, and refusing one that changes its shape or learns the cases by heart."""

import re
from collections import Counter
from collections.abc import Sequence

from promptlab.errors import PromptlabError, listing
from promptlab.inputs.prompts import Case, Template, placeholders
from promptlab.models.replies import StrictReply
from promptlab.models.session import Session
from promptlab.run.rubric import Rubric
from promptlab.run.setup import Setup
from promptlab.workflows.writing import Sections, request

_COPIED, _SHORTEST = 40, 5
_REWRITE = """Another assistant followed the quoted prompt, and gave the faulty answers. Aim at {aim}
Find a general rule that would have led it to the right answers, and copy no input or answer. Then write its \
prompt again, with a sentence or two added, reworded or removed, so that the prompt states your rule. Keep \
the intent, and every other line, message and placeholder exactly as it is.
Reply with one JSON object: your rule in one sentence as the reason, then that assistant's whole new prompt.
{{"reason": "...", "prompt": "..."}}"""


class Rewrite(StrictReply):
    reason: str = ""
    prompt: str


async def rewrite(session: Session, rubric: Rubric, old: str, shown: Sections, aim: str, n: int) -> Rewrite:
    qualities = "\n".join(f"{d.id}: {d.description or d.rule or d.measure}" for d in rubric.dimensions)
    intent = rubric.setup.experiment.intent
    material = [*shown, ("qualities_to_keep", qualities), ("intent", intent), ("prompt", old)]
    asked = request(rubric.setup.judge.model, material, _REWRITE.format(aim=aim), Rewrite, n)
    new: Rewrite = (await session.ask(asked, Rewrite)).parsed
    # A small model takes a last line with placeholders for data, and leaves it out however it is asked.
    instructions, _, last = old.rstrip().rpartition("\n")
    if instructions and new.prompt.strip() and "{{" in last and "{{" not in new.prompt:
        return Rewrite(reason=new.reason, prompt=f"{new.prompt.rstrip()}\n\n{last}")
    return new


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
