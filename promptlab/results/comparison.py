"""The result of a comparison: its frames, its verdicts and its decision."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from promptlab.errors import check_known
from promptlab.files import StrPath, digest
from promptlab.frames import Frame
from promptlab.report.page import Block
from promptlab.results.about import About
from promptlab.results.base import Presentable, number, written
from promptlab.results.labels import MatchedLabels, label_column, match_labels
from promptlab.results.method import outage
from promptlab.stats.decision import RANKING, Decision, decide
from promptlab.stats.intervals import N_RESAMPLES
from promptlab.stats.outcomes import case_outcomes
from promptlab.stats.verdicts import Finding, Method, find

if TYPE_CHECKING:
    from promptlab.results.audit import Audit
    from promptlab.results.browsing import Browser
    from promptlab.results.slices import Slices

Requirement = Literal["better", "no-worse"]
ROWS_FORMAT = "promptlab-comparisons/1"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Presentable):
    """A candidate against a baseline. Of several, it is the leader's; ``result[name]`` is another's."""

    judgments: pd.DataFrame
    candidate: str = "candidate"
    baseline: str = "baseline"
    candidates: tuple[str, ...] = ()
    cases: pd.DataFrame | None = None
    outputs: pd.DataFrame | None = None
    labels: pd.DataFrame | None = None
    about: About = field(default_factory=About)
    n_resamples: int = N_RESAMPLES
    seed: int = 0
    path: Path | None = None
    """Where the run is saved."""

    @property
    def title(self) -> str:  # type: ignore[override]
        title = f"Prompt comparison: {self.candidate} against {self.baseline}"
        return f"{title} · {self.about.experiment}" if self.about.experiment else title

    def __getitem__(self, candidate: str) -> "Comparison":
        check_known("candidate", candidate, self.rivals)
        return self.rivals[candidate]

    @cached_property
    def rivals(self) -> dict[str, "Comparison"]:
        names = self.candidates or (self.candidate,)
        return {name: self if name == self.candidate else replace(self, candidate=name) for name in names}

    def saved_at(self, path: Path) -> "Comparison":
        # In place, since a copy would work out every verdict again.
        object.__setattr__(self, "path", path)
        return self

    def leader(self) -> "Comparison":
        """The candidate that is most fit to ship."""

        def standing(result: Comparison) -> tuple[int, bool, float]:
            preferences = pd.Series([finding.final.preference for finding in result.findings.values()])
            return RANKING.index(result.decision), not result.ruling.no_worse, -preferences.fillna(0).mean()

        return min(self.rivals.values(), key=standing)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The judgments on this candidate and this baseline."""
        names = [self.candidate, self.baseline]
        first, second = self.judgments["model_a"], self.judgments["model_b"]
        return self.judgments[first.isin(names) & second.isin(names) & (first != second)]

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """One row for each case and dimension. ``label`` is what people said, in the random sample."""
        frame, sample = self._judged, self.matched_labels.sample
        if sample:
            frame = frame.assign(label=label_column(frame, sample))
        return Frame(frame)

    @cached_property
    def _judged(self) -> pd.DataFrame:
        return case_outcomes(self.judgments, self.candidate, self.baseline)

    @cached_property
    def matched_labels(self) -> MatchedLabels:
        labels = self.labels
        if labels is None or labels.empty:
            return MatchedLabels({}, {}, {}, [])
        notes = []
        if len(self.candidates) > 1 and (untied := labels["candidate_hash"].isna()).any():
            labels = labels[~untied]
            notes.append("Imported labels do not say which candidate they are for, and are not used.")
        judged = self._judged[self._judged["outcome"] != "missing"]
        matched = match_labels(labels, judged, self.answer_hashes, (self.baseline, self.candidate))
        return replace(matched, notes=notes + matched.notes)

    @cached_property
    def answer_hashes(self) -> dict[str, tuple[str, str]]:
        """For each case, the hashes of the baseline's and the candidate's first answers."""
        if self.outputs is not None:
            old, new = self.answers(self.baseline), self.answers(self.candidate)
            return {
                case: (answer_hash(old[case]), answer_hash(new[case])) for case in old.keys() & new.keys()
            }
        if "a_hash" not in self.rows:
            return {}
        rows = self.rows[self.rows["model_a"] == self.baseline]
        return dict(zip(rows["id"], zip(rows["a_hash"], rows["b_hash"], strict=True), strict=True))

    def answers(self, variant: str) -> dict[str, str]:
        """One side's first answer to each case."""
        if self.outputs is None:
            return {}
        rows = self.outputs[
            (self.outputs["variant"] == variant) & self.outputs["text"].notna()
        ].drop_duplicates("id")
        return dict(zip(rows["id"].tolist(), rows["text"].tolist(), strict=True))

    @cached_property
    def methods(self) -> dict[str, Method]:
        own = [name for name in ("margin", "required", "sampling") if name in self.rows]
        firsts = self.rows.drop_duplicates("dimension")[["dimension", *own]].to_dict("records")
        shared = Method(
            family=len(firsts) * max(len(self.candidates), 1), n_resamples=self.n_resamples, seed=self.seed
        )
        return {
            row["dimension"]: replace(shared, **{n: row[n] for n in own if pd.notna(row[n])})
            for row in firsts
        }

    @cached_property
    def by_dimension(self) -> dict[str, pd.DataFrame]:
        return {str(name): group for name, group in self.outcomes.groupby("dimension", sort=False)}

    @cached_property
    def findings(self) -> dict[str, Finding]:
        return {name: find(outcomes, self.methods[name]) for name, outcomes in self.by_dimension.items()}

    @cached_property
    def ruling(self) -> Decision:
        readings = {name: finding.final for name, finding in self.findings.items()}
        harsher = {
            name: find(outcomes, self.methods[name], failures_lose=True).final
            for name, outcomes in self.by_dimension.items()
            if outcomes["failed"].any()
        }
        return decide(readings, readings | harsher)

    @property
    def decision(self) -> str:
        """BETTER, WORSE, MIXED, TIED, INCONCLUSIVE or INSUFFICIENT_EVIDENCE."""
        return self.ruling.name

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each dimension: counts, rates, interval and verdict."""
        return Frame(
            [summary_row(name, self.by_dimension[name], finding) for name, finding in self.findings.items()]
        )

    @property
    def failures(self) -> pd.DataFrame:
        """The cases that the candidate failed to answer or lost, worst dimension first, with the texts."""
        return self.browser.table(self.browser.select())

    @cached_property
    def browser(self) -> "Browser":
        from promptlab.results.browsing import Browser

        return Browser(self)

    @cached_property
    def audit(self) -> "Audit":
        """The judge's biases, and its agreement with people."""
        from promptlab.results.audit import Audit

        return Audit(self)

    def slices(self, column: str) -> "Slices":
        """The same statistics for each value of a case column. They are exploratory."""
        from promptlab.results.slices import Slices

        return Slices.of(self, column)

    @property
    def calls_failed(self) -> bool:
        """Whether the run's own failures left over 10% of a dimension missing."""
        findings = [finding for rival in self.rivals.values() for finding in rival.findings.values()]
        return bool(self.about.spend) and any(finding.tally.too_many_missing for finding in findings)

    @property
    def outage(self) -> str:
        return outage(self.judgments)

    def exit_code(self, require: Requirement = "better") -> int:
        """0 if the requirement is met, 2 if not, and 1 if the run could not tell."""
        met = {"better": self.decision == "BETTER", "no-worse": self.ruling.no_worse}
        check_known("requirement", require, met)
        return 1 if self.calls_failed else 0 if met[require] else 2

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        result = {
            "decision": self.decision,
            "candidate": self.candidate,
            "baseline": self.baseline,
            **self._verdicts(),
        }
        if len(self.candidates) > 1:
            result["candidates"] = {
                name: {"decision": r.decision, **r._verdicts()} for name, r in self.rivals.items()
            }
        if self.about.spend:
            result |= {
                "spend": self.about.spend,
                "part": self.about.part,
                "held_back_uses": self.about.held_back_uses,
            }
        return result | {"notes": [*self.about.notes, *self.matched_labels.notes, *self.audit.warnings]}

    def _verdicts(self) -> dict[str, Any]:
        rows = {row["dimension"]: row for row in self.summary.to_dict("records")}
        by_dimension = {name: _dimension_json(rows[name], finding) for name, finding in self.findings.items()}
        return {"reason": self.ruling.reason, "by_dimension": by_dimension}

    def to_comparisons(self, path: StrPath | None = None) -> str:
        """The judgments as JSON Lines, which ``analyze`` reads back to the same verdicts."""
        rows = self.judgments.assign(format=ROWS_FORMAT)
        if self.outputs is not None:
            hashes = {
                (v, case): answer_hash(text)
                for v in [self.baseline, *self.rivals]
                for case, text in self.answers(v).items()
            }
            for side in "ab":
                rows[f"{side}_hash"] = [
                    hashes.get(key) for key in zip(rows[f"model_{side}"], rows["id"], strict=True)
                ]
        return written(
            rows.to_json(orient="records", lines=True, force_ascii=False, double_precision=15), path
        )

    def to_csv(self, path: StrPath | None = None) -> str:
        """Every case and dimension with its outcome, answers and reasons, for a spreadsheet."""
        from promptlab.report.exports import csv_text

        return written(csv_text(self.browser.table(self.browser.select(outcome="all"))), path)

    def blocks(self, *, full: bool) -> list[Block]:
        from promptlab.results.comparison_page import page

        return page(self, full=full)


def answer_hash(text: str) -> str:
    # The prefix stops a spreadsheet from reading a hash of digits as a number.
    return f"h{digest(text)}"


def summary_row(dimension: str, outcomes: pd.DataFrame, finding: Finding) -> dict[str, Any]:
    counts, raw = finding.tally.counts, finding.raw
    n = counts.n or float("nan")
    row = {
        "dimension": dimension,
        "n": counts.n,
        "n_missing": finding.tally.n_missing,
        **counts._asdict(),
        "candidate_win_rate": counts.wins / n,
        "baseline_win_rate": counts.losses / n,
        "tie_rate": counts.ties / n,
        "preference": raw.preference,
        "ci_low": raw.low,
        "ci_high": raw.high,
        "margin": finding.method.margin,
        "verdict": raw.verdict,
        "confirmed": raw.confirmed,
        "flip_rate": finding.tally.flip_rate,
        "baseline_pass_rate": outcomes["baseline_pass"].mean(),
        "candidate_pass_rate": outcomes["candidate_pass"].mean(),
        "note": raw.note,
    }
    if corrected := finding.corrected:
        values = (corrected.preference, corrected.low, corrected.high, corrected.verdict)
        row |= {
            f"corrected_{k}": v
            for k, v in zip(("preference", "ci_low", "ci_high", "verdict"), values, strict=True)
        }
    return row


def _dimension_json(row: dict[Any, Any], finding: Finding) -> dict[str, Any]:
    shown = {
        key: value for key, value in row.items() if not key.startswith(("dimension", "ci_", "corrected_"))
    }
    entry = {key: number(value) if isinstance(value, float) else value for key, value in shown.items()}
    entry["candidate_ci95"] = [finding.raw.low, finding.raw.high]
    if finding.calibration and (corrected := finding.corrected):
        entry["calibration"] = {
            "preference": corrected.preference,
            "ci95": [corrected.low, corrected.high],
            "kappa": number(finding.calibration.kappa[0]),
            "n_labels": finding.calibration.n_labels,
            "verdict": corrected.verdict,
            "note": corrected.note,
        }
    return entry
