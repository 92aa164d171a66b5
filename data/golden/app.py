"""A tiny question-answering system for a town library, for the gate to test."""

import re
from collections import Counter
from pathlib import Path


def _stems(text):
    return {word[:5] for word in re.findall(r"[a-z]{3,}", text.lower())}


ENTRIES = Path(__file__).with_name("faq.txt").read_text(encoding="utf-8").splitlines()
SPREAD = Counter(stem for entry in ENTRIES for stem in _stems(entry))


def answer(question):
    """The released system: the entry that shares the rarest words with the question."""
    return max(ENTRIES, key=lambda entry: sum(1 / SPREAD[stem] for stem in _stems(question) & _stems(entry)))


def answer_briefly(question):
    """The proposed change: only the entry's first sentence."""
    return re.split(r"(?<=\.) ", answer(question))[0]
