"""A run as tidy frames, the record of how it came about, and the base of every view of it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from promptlab import __version__
from promptlab.cases.cells import Frame, as_text
from promptlab.files import digest
from promptlab.models.budget import Spend
from promptlab.report.page import Block, Text
from promptlab.report.result import Presentable

# What the engine adds to each score, and its value in rows that come from elsewhere.
_CONTEXT = {"failed": False, "identical": False, "repeat": 0}
_SIDES = {"model_a": "variant", "model_b": "compared_with"}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class RunInfo:
    """Settings are plain dicts, as the experiment file holds them, so any later release can read them."""

    experiment: str = ""
    time: str = field(default_factory=now)
    release: str = __version__
    fingerprint: str = ""
    """A hash of the settings that the result depends on."""
    code: dict[str, str] = field(default_factory=dict)
    """The hash of each of the user's own source files that ran."""
    intent: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    answer_columns: list[str] = field(default_factory=list)
    prompts: dict[str, str | None] = field(default_factory=dict)
    prompt_hashes: dict[str, str] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The model of each side that has a prompt."""
    judge: dict[str, Any] | None = None
    dimensions: list[dict[str, Any]] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    spend: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    part: str = "all"
    """Which cases were used: "all", "iteration" or "held-back"."""
    held_back_uses: int = 0
    unconfirmed: bool = False
    """Whether the experiment holds cases back, and this run was not on them."""

    @classmethod
    def read(cls, saved: dict[str, Any]) -> RunInfo:
        """Where a run has one ``model``, it answered for every side that has a prompt."""
        fields = {key: value for key, value in saved.items() if key != "model"}
        if saved.get("model"):
            fields["models"] = dict.fromkeys(saved["prompt_hashes"], saved["model"])
        return cls(**fields)

    @property
    def when(self) -> str:
        return f"{self.time[:16].replace('T', ' ')} UTC"


@dataclass(frozen=True, eq=False)
class Run:
    """Every result is a view of one. Another judge's rows come with no cases and no outputs.

    A row of ``scores`` is a Score with its ``dimension``, its case's ``unit``, the variant that it is
    ``compared_with``, whether its answer ``failed`` or is ``identical`` to that one's, and how to read it.
    """

    cases: Frame | None
    outputs: pd.DataFrame | None
    scores: pd.DataFrame
    about: RunInfo = field(default_factory=RunInfo)

    @cached_property
    def marks(self) -> pd.DataFrame:
        """The scores, for reading one side alone. A blank breaks no limit on length, but that is no pass."""
        blank = self.scores["failed"].astype(bool) & (self.scores["value"] > 0)
        return self.scores.assign(
            value=self.scores["value"].mask(blank, 0),
            reason=self.scores["reason"].astype(object).mask(blank, "The answer is empty."),
        )

    def answers(self, variant: str, *, whole: bool = False) -> dict[str, str]:
        """One variant's first answer to each case. With ``whole``, an exchange gives its transcript."""
        if self.outputs is None:
            return {}
        rows = self.outputs[(self.outputs["variant"] == variant) & self.outputs["text"].notna()]
        rows = rows.drop_duplicates("id")
        texts = rows["transcript"].fillna(rows["text"]) if whole and "transcript" in rows else rows["text"]
        return dict(zip(rows["id"].tolist(), texts.tolist(), strict=True))

    @cached_property
    def hashes(self) -> dict[str, dict[str, str]]:
        """By variant and case, a hash of the whole first answer. Labels are tied to it."""
        variants = [] if self.outputs is None else self.outputs["variant"].unique()
        # The prefix stops a spreadsheet from reading a hash of digits as a number.
        return {
            variant: {case: f"h{digest(text)}" for case, text in self.answers(variant, whole=True).items()}
            for variant in variants
        }


def scores_from(judgments: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Comparison rows as scores. A row with a pass mark on either side was graded answer by answer."""
    theirs = judgments.columns.intersection(["value", "against", "failed", *_SIDES.values()])
    scores = judgments.drop(columns=theirs).rename(columns={**_SIDES, "score": "value"})
    scores = scores.assign(against=scores["compared_with"])
    if "a_pass" in scores:
        alone = scores["a_pass"].notna() | scores["b_pass"].notna()
        scores["value"] = scores["value"].mask(alone, scores["a_pass"]).astype(float)
        scores["against"] = scores["against"].mask(alone)
    if "candidate_failed" in scores:
        scores["failed"] = scores["candidate_failed"].astype(bool) & (scores["variant"] != baseline)
    defaults = {"unit": scores["id"], "reason": None, "error": None, "judge": None, **_CONTEXT}
    scores = scores.assign(**{name: value for name, value in defaults.items() if name not in scores})
    return Frame(scores.drop(columns=["a_pass", "b_pass", "candidate_failed"], errors="ignore"))


def judgments_from(scores: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Scores as comparison rows, one for each order, which ``scores_from`` reads back."""
    rows = scores.reset_index(drop=True)
    keys = ["id", "dimension", "repeat"]
    opposite = rows[[*keys, "variant", "compared_with", "value", "failed"]].set_axis(
        [*keys, "compared_with", "variant", "value", "failed"], axis=1
    )
    keys += _SIDES.values()
    other = rows[keys].merge(opposite.drop_duplicates(keys), how="left")
    alone, ours = rows["against"].isna(), rows["variant"] != baseline
    own_failed, other_failed = rows["failed"].astype(bool), other["failed"].eq(True)
    rows = rows.assign(
        value=rows["value"].mask(alone, 0.5 + np.sign(rows["value"] - other["value"]) / 2),
        a_pass=rows["value"].where(alone),
        b_pass=other["value"].where(alone),
        candidate_failed=(own_failed != other_failed) & (own_failed == ours),
    )
    names = {"value": "score"} | {new: old for old, new in _SIDES.items()}
    rows = rows.drop(columns=["against", "failed"], errors="ignore").rename(columns=names)
    first = ["id", "dimension", "repeat", "model_a", "model_b", "score"]
    return Frame(rows[[*first, *rows.columns.drop(first)]])


@dataclass(frozen=True, eq=False, repr=False)
class Result(Presentable):
    run: Run
    path: Path | None = field(default=None, kw_only=True)
    """Where the run is saved."""
    recorded: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """For a run that was opened from its file, the result that it had."""

    @property
    def about(self) -> RunInfo:
        return self.run.about

    @property
    def cases(self) -> Frame | None:
        return self.run.cases

    @property
    def outputs(self) -> pd.DataFrame | None:
        return self.run.outputs

    @property
    def commonest_error(self) -> str:
        errors = self.run.scores["error"].dropna()
        return str(errors.mode().iloc[0]) if len(errors) else ""

    @property
    def outage(self) -> str:
        return f"Failures left over 10% of the cases missing. The commonest error: {self.commonest_error}"

    def spent(self) -> list[Block]:
        return [Text(f"This run: {Spend(**self.about.spend)}.", "quiet")] if self.about.spend else []

    def facts(self) -> list[tuple[str, str]]:
        """Models, versions, hashes and cost."""
        about = self.about
        facts = [("Run", f"{about.when}, with promptlab {about.release}")]
        for name, source in about.sources.items():
            facts.append(
                (
                    name,
                    f"{source}, hash {about.prompt_hashes[name]}" if name in about.prompt_hashes else source,
                )
            )
        if about.columns:
            facts.append(
                ("Columns", ", ".join(f"{role}: {column}" for role, column in about.columns.items()))
            )
        for name, model in about.models.items():
            assert self.outputs is not None
            facts.append(
                (f"Model, {name}", _described(model, self.outputs[self.outputs["variant"] == name], "model"))
            )
        if about.judge:
            facts.append(("Judge", _described(about.judge, self.run.scores, "judge")))
        if about.spend:
            spend = Spend(**about.spend)
            facts.append(
                ("Spent", f"{spend}; {spend.input_tokens:,} tokens in and {spend.output_tokens:,} out")
            )
        return facts


def _described(settings: dict[str, Any], rows: pd.DataFrame, version: str) -> str:
    own = {key: value for key, value in settings.items() if key != "name"}
    parts = [settings["name"], as_text(own or None)]
    for column, lead in ((version, "replied as"), ("dropped", "refused our default")):
        if column in rows and (values := sorted(filter(None, rows[column].dropna().unique()))):
            parts.append(f"{lead} {', '.join(values)}")
    return "; ".join(filter(None, parts))
