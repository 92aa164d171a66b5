"""Which of people's labels apply to a comparison, and which of those may correct it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from promptlab.errors import PromptlabError, listing
from promptlab.inputs.tables import place
from promptlab.report.page import count
from promptlab.stats.sampling import lot

VERSION = 1

Key = tuple[str, str]
"""A dimension and a case id."""


@dataclass(frozen=True)
class MatchedLabels:
    """People's outcomes for the candidate. ``sample`` corrects the verdict; the others never do."""

    sample: dict[Key, str]
    drawn: dict[Key, str]
    picked: dict[Key, str]
    notes: list[str]

    @property
    def given(self) -> dict[Key, str]:
        """Every label for the present answers, however its case was chosen."""
        return self.picked | self.drawn


def label_column(outcomes: pd.DataFrame, labels: Mapping[Key, str]) -> "pd.Series[Any]":
    keys = zip(outcomes["dimension"], outcomes["id"], strict=True)
    return pd.Series([labels.get(key) for key in keys], outcomes.index, dtype=object)


def labelling_order(dimension: str, ids: Iterable[str]) -> list[str]:
    """The random order in which cases are offered for labelling."""
    return sorted(ids, key=lambda case: lot(case, f"label {dimension}"))


def check_labels(labels: pd.DataFrame, names: tuple[str, str]) -> None:
    """Refuse a label that cannot be read. ``names`` are the baseline's and the candidate's."""
    for index, label in zip(labels.index, labels.to_dict("records"), strict=True):
        if str(label["version"] or VERSION) not in (str(VERSION), f"{VERSION}.0"):
            raise PromptlabError(
                f"{place(labels, index)}: a newer promptlab wrote this label. Upgrade promptlab."
            )
        if label["winner"].casefold() not in (votes := _votes(label, names)):
            raise PromptlabError(
                f'{place(labels, index)}: the winner is "{label["winner"]}". Write one of {listing(votes)}.'
            )


def match_labels(
    labels: pd.DataFrame, judged: pd.DataFrame, hashes: Mapping[str, tuple[str, str]], names: tuple[str, str]
) -> MatchedLabels:
    """``judged`` holds the outcomes that are not missing; ``hashes`` and ``names`` are baseline first."""
    check_labels(labels, names)
    known = set(zip(judged["dimension"], judged["id"], strict=True))
    dimensions = list(judged["dimension"].unique())
    votes: dict[Key, list[int]] = defaultdict(list)
    drawn: dict[Key, str] = {}
    picked: dict[Key, str] = {}
    lapsed: set[Key] = set()
    unmatched = []
    for label in labels.to_dict("records"):
        only = len(dimensions) == 1 and label["dimension"] == "overall"
        key = (dimensions[0] if only else label["dimension"], label["id"])
        given_for = (label["baseline_hash"], label["candidate_hash"])
        vote = _votes(label, names)[label["winner"].casefold()]
        if key not in known:
            unmatched.append(f"{label['id']} ({label['dimension']})")
        elif any(given_for) and hashes.get(key[1], given_for) != given_for:
            lapsed.add(key)
        elif label["random"] is False or any(given_for):
            ours = picked if label["random"] is False else drawn
            ours[key] = _outcome(vote)
        else:
            votes[key].append(vote)
    imported = {key: _outcome(sum(cast)) for key, cast in votes.items()}
    sample = imported | _unbroken(drawn, imported, known)
    tallies = Counter(
        imported=len(imported), lapsed=len(lapsed - drawn.keys() - picked.keys()), picked=len(picked)
    )
    tallies["waiting"] = len(drawn.keys() - sample.keys())
    notes = [text.format(count(tallies[name], "label")) for name, text in _NOTES.items() if tallies[name]]
    if unmatched:
        notes.append(
            f"No judged case here matches {count(len(unmatched), 'label')}: {listing(unmatched, 3)}."
        )
    return MatchedLabels(sample, drawn | imported, picked, notes)


_NOTES = {
    "imported": "Imported: {}, taken to be a random sample. With chosen cases, the correction is not valid.",
    "lapsed": "Lapsed, because the answers have changed: {}.",
    "waiting": "Set aside until the cases before them in the random sample are labelled: {}.",
    "picked": "Left out of the correction, as not drawn at random: {}.",
}


def _unbroken(drawn: dict[Key, str], imported: dict[Key, str], known: set[Key]) -> dict[Key, str]:
    # Labels that survive an edit are those whose answers it left alone, which is no random sample.
    # The start of the random order, up to its first gap, is one.
    sample = {}
    for dimension in {dimension for dimension, _ in drawn}:
        for case in labelling_order(dimension, (case for name, case in known if name == dimension)):
            if (key := (dimension, case)) in drawn:
                sample[key] = drawn[key]
            elif key not in imported:
                break
    return sample


def _votes(label: Mapping[Any, Any], names: tuple[str, str]) -> dict[str, int]:
    roles = {"baseline": -1, "candidate": 1, "tie": 0}
    named = {names[0].casefold(): -1, names[1].casefold(): 1}
    # Our own labels always name a role, even where a side has the other role's name.
    return named | roles if label["baseline_hash"] else roles | named


def _outcome(balance: int) -> str:
    return "win" if balance > 0 else "loss" if balance < 0 else "tie"
