"""Which of people's labels apply to a comparison, and which of those may correct it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame, as_name
from promptlab.cases.tables import place
from promptlab.errors import PromptlabError, listing
from promptlab.report.page import count
from promptlab.stats.calibration import MIN_LABELS
from promptlab.stats.stopping import uniform_hash

VERSION = 1
MAX_NEW = 0.2
"""Labels speak for a set of cases while at most this share of it came after they were drawn."""
# At this preference or below, the labels would not have shown a dimension safe under the usual margin.
_LOSING = 0.45
_OUTCOMES = {1: "win", 0: "tie", -1: "loss"}

Label = Mapping[Any, Any]
Key = tuple[str, str]
"""A dimension and a case id."""


@dataclass(frozen=True)
class MatchedLabels:
    """People's outcomes for the candidate. ``sample`` corrects the verdict; the others never do."""

    sample: dict[Key, str]
    drawn: dict[Key, str]
    picked: dict[Key, str]
    notes: list[str]
    objections: dict[str, str] = field(default_factory=dict)
    """By dimension, why it must not ship: labels that showed a loss have gone, with none in their place."""

    @property
    def given(self) -> dict[Key, str]:
        """Every label for the present answers, however its case was chosen."""
        return self.picked | self.drawn


def label_column(outcomes: pd.DataFrame, labels: Mapping[Key, str]) -> pd.Series[Any]:
    if not labels:
        return pd.Series([None] * len(outcomes), outcomes.index, dtype=object)
    keys = zip(outcomes["dimension"].tolist(), outcomes["id"].tolist(), strict=True)
    return pd.Series([labels.get(key) for key in keys], outcomes.index, dtype=object)


def labelling_order(dimension: str, ids: Iterable[str]) -> list[str]:
    """The random order in which cases are offered for labelling."""
    return sorted(ids, key=lambda case: uniform_hash(case, f"label {dimension}"))


def check_labels(labels: Frame, names: tuple[str, str]) -> None:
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


def preferred(label: Label, hashes: tuple[str, str], names: tuple[str, str]) -> str:
    """What a label says of two answers, such as "h1 > h2", whichever side gave each."""
    baseline, candidate = hashes
    vote = _vote(label, names)
    if vote == 0:
        return " = ".join(sorted(hashes))
    return f"{candidate} > {baseline}" if vote > 0 else f"{baseline} > {candidate}"


def is_imported(label: Label) -> bool:
    """Whether it does not itself say which answers it was given for."""
    return not (label["baseline_hash"] or label["candidate_hash"])


def match_labels(
    labels: Frame, judged: pd.DataFrame, hashes: Mapping[str, tuple[str, str]], names: tuple[str, str]
) -> MatchedLabels:
    """``judged`` holds the outcomes that are not missing; ``hashes`` and ``names`` are baseline first."""
    check_labels(labels, names)
    known = set(zip(judged["dimension"], judged["id"], strict=True))
    dimensions = list(judged["dimension"].unique())
    every = [_read(label, dimensions, hashes, names) for label in labels.to_dict("records")]
    here = [vote for vote in every if vote.key in known]
    current = [vote for vote in here if not vote.lapsed]
    drawn = _outcomes(vote for vote in current if vote.kind == "drawn")
    picked = _outcomes(vote for vote in current if vote.kind == "picked")

    # Labels that survive an edit are those whose answers it left alone, which is no random sample.
    gaps = [vote for vote in here if vote.lapsed and vote.kind != "picked" and vote.key not in drawn]
    broken = {vote.batch for vote in gaps if vote.kind == "imported"}
    broken |= {vote.batch for vote in here if vote.outgrown}
    theirs = [vote for vote in current if vote.kind == "imported"]
    imported = _outcomes(vote for vote in theirs if vote.batch not in broken)
    set_aside = _outcomes(vote for vote in theirs if vote.key not in imported)
    sample = imported | _unbroken(drawn, imported, {vote.key for vote in gaps}, known)

    tallies = {
        "imported": len(imported),
        "lapsed": len({vote.key for vote in here} - {vote.key for vote in current}),
        "waiting": len(drawn.keys() - sample.keys()),
        "set aside": len(set_aside),
        "picked": len(picked),
    }
    notes = [text.format(count(tallies[name], "label")) for name, text in _NOTES.items() if tallies[name]]
    if broken:
        notes.append(_NEW_ROUND)
    if unmatched := [f"{vote.key[1]} ({vote.key[0]})" for vote in every if vote.key not in known]:
        notes.append(
            f"No judged case here matches {count(len(unmatched), 'label')}: {listing(unmatched, 3)}."
        )
    objections = _objections(every, sample, dimensions)
    notes += objections.values()
    return MatchedLabels(sample, drawn | imported, set_aside | picked, notes, objections)


_NOTES = {
    "imported": "Imported: {}, taken to be a random sample. With chosen cases, the correction is not valid.",
    "lapsed": "Lapsed, because the answers have changed: {}.",
    "waiting": "Set aside until the cases before them in the random sample are labelled: {}.",
    "set aside": "Imported, but no longer a random sample of these cases and answers: {}.",
    "picked": "Left out of the correction, as not drawn at random: {}.",
}
_NEW_ROUND = (
    "Imported labels belong to the cases and answers that they first met. When you label a new sample, "
    'give its rows a new value in a "round" column.'
)


@dataclass(frozen=True)
class _Vote:
    key: Key
    value: int
    kind: str
    """Drawn, imported or picked."""
    batch: tuple[str, str]
    """The dimension and the round: imported labels that stand or fall together."""
    lapsed: bool
    outgrown: bool


def _read(
    label: Label, dimensions: list[str], hashes: Mapping[str, tuple[str, str]], names: tuple[str, str]
) -> _Vote:
    dimension = label["dimension"]
    if dimension == "overall" and len(dimensions) == 1:
        dimension = dimensions[0]
    present = hashes.get(label["id"])
    if present is None:
        lapsed = False
    elif is_imported(label):
        lapsed = label.get("first_met") not in (None, preferred(label, present, names))
    else:
        lapsed = (label["baseline_hash"], label["candidate_hash"]) != present
    kind = "imported" if is_imported(label) else "drawn"
    if label["random"] is False:
        kind = "picked"
    batch = (dimension, as_name(label.get("round")))
    outgrown = kind == "imported" and label.get("outgrown") is True
    return _Vote((dimension, label["id"]), _vote(label, names), kind, batch, lapsed, outgrown)


def _outcomes(votes: Iterable[_Vote]) -> dict[Key, str]:
    """Imported labels for a case are several people's, and add up. Any other replaces those before it."""
    balances: dict[Key, int] = defaultdict(int)
    for vote in votes:
        if vote.kind == "imported":
            balances[vote.key] += vote.value
        else:
            balances[vote.key] = vote.value
    return {key: _OUTCOMES[int(np.sign(balance))] for key, balance in balances.items()}


def _unbroken(
    drawn: dict[Key, str], imported: dict[Key, str], lapsed: set[Key], known: set[Key]
) -> dict[Key, str]:
    """The longest start of the random order with no lapsed label, and few cases that have none.

    A case that was passed over came after the draw, so such cases show how much of the set is new.
    """
    sample: dict[Key, str] = {}
    for dimension in {dimension for dimension, _ in drawn}:
        order = labelling_order(dimension, (case for name, case in known if name == dimension))
        keys = [(dimension, case) for case in order]
        end = passed_over = 0
        for position, key in enumerate(keys, 1):
            if key in drawn or key in imported:
                if passed_over <= MAX_NEW * position:
                    end = position
            elif key in lapsed:
                break
            else:
                passed_over += 1
        sample |= {key: drawn[key] for key in keys[:end] if key in drawn}
    return sample


def _objections(votes: list[_Vote], sample: dict[Key, str], dimensions: list[str]) -> dict[str, str]:
    """Without these, editing a prompt or adding cases would hand the decision back to an overruled judge."""
    uncounted = [vote for vote in votes if vote.kind != "picked" and (vote.lapsed or vote.key not in sample)]
    earlier = sample | _outcomes(uncounted)
    objections = {}
    for dimension in dimensions:
        said = Counter(outcome for (name, _), outcome in earlier.items() if name == dimension)
        short = MIN_LABELS - sum(name == dimension for name, _ in sample)
        if short <= 0 or said.total() < MIN_LABELS:
            continue
        if said["win"] + said["tie"] / 2 <= _LOSING * said.total():
            objections[dimension] = (
                f"People preferred the baseline on {dimension}, {said['loss']} to {said['win']}, and those "
                f"labels no longer speak for these answers. Label {short} more at random, or remove "
                "the old ones."
            )
    return objections


def _vote(label: Label, names: tuple[str, str]) -> int:
    return _votes(label, names)[label["winner"].casefold()]


def _votes(label: Label, names: tuple[str, str]) -> dict[str, int]:
    roles = {"baseline": -1, "candidate": 1, "tie": 0}
    named = {names[0].casefold(): -1, names[1].casefold(): 1}
    # Our own labels always name a role, even where a side has the other role's name.
    return named | roles if label["baseline_hash"] else roles | named
