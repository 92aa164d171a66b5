"""One candidate against the baseline, in a run that may have several: its verdicts and its decision."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.report.page import INTERVAL, percent
from promptlab.report.result import without_nan
from promptlab.run.record import Result
from promptlab.stats.calibration import LengthBias, length_bias
from promptlab.stats.decision import ANSWERED, Decision, decide
from promptlab.stats.intervals import N_RESAMPLES
from promptlab.stats.outcomes import case_outcomes, scores_between
from promptlab.stats.ratio import Ratio, amounts
from promptlab.stats.verdicts import Finding, Preference, find
from promptlab.workflows.breakdown import Breakdown, breakdowns
from promptlab.workflows.labels import MatchedLabels, label_column, match_labels
from promptlab.workflows.sides import Side

ESTIMATE = {"Verdict": "{verdict}", "Preference": "{preference:.1%}", "95% interval": INTERVAL}
"""How a table shows a ``summary_row``."""

_WORDIER = 0.10
_ABOUT_LENGTH = re.compile(
    r"concis|brev|brief|length|short|verbos|wordy|succinct|terse|\bwords\b|\blong|简洁|长度|簡潔", re.I
)


@dataclass(frozen=True, eq=False, repr=False)
class Pair(Result):
    candidate: str = "candidate"
    baseline: str = "baseline"
    candidates: tuple[str, ...] = ()
    """All that were tried in the run, and so share its allowance for luck."""
    labels: Frame | None = None
    n_resamples: int = N_RESAMPLES
    seed: int = 0

    @cached_property
    def scores(self) -> pd.DataFrame:
        return scores_between(self.run.scores, self.candidate, self.baseline)

    @cached_property
    def outcomes(self) -> Frame:
        """One row for each case and dimension. ``label`` is what people said, in the random sample."""
        if sample := self.matched_labels.sample:
            return Frame(self._judged.assign(label=label_column(self._judged, sample)))
        return Frame(self._judged)

    @cached_property
    def _judged(self) -> pd.DataFrame:
        return case_outcomes(self.scores, self.candidate, self.baseline)

    @cached_property
    def by_dimension(self) -> dict[str, pd.DataFrame]:
        return {str(name): group for name, group in self.outcomes.groupby("dimension", sort=False)}

    @cached_property
    def matched_labels(self) -> MatchedLabels:
        labels = self.labels
        if labels is None or labels.empty:
            return MatchedLabels({}, {}, {}, [])
        notes = []
        untied = labels.filter(["candidate_hash", "first_met"]).isna().all(axis=1)
        if len(self.candidates) > 1 and untied.any():
            labels = labels[~untied]
            notes.append("Imported labels do not say which candidate they are for, and are not used.")
        judged = self._judged[self._judged["outcome"] != "missing"]
        # Labels that name no dimension are for the only one, also when a failed answer adds another.
        judged = judged[~judged["dimension"].isin(set(ANSWERED) - set(labels["dimension"]))]
        matched = match_labels(labels, judged, self.answer_hashes, (self.baseline, self.candidate))
        return replace(matched, notes=notes + matched.notes)

    def answers(self, variant: str) -> dict[str, str]:
        """One side's first answer to each case."""
        return self.run.answers(variant)

    @cached_property
    def answer_hashes(self) -> dict[str, tuple[str, str]]:
        """For each case, the hashes of the baseline's and the candidate's first answers."""
        if self.outputs is not None:
            old, new = (self.run.hashes.get(side, {}) for side in (self.baseline, self.candidate))
            return {case: (old[case], new[case]) for case in old.keys() & new.keys()}
        if "a_hash" not in self.scores:
            return {}
        rows = self.scores[self.scores["variant"] == self.baseline]
        return dict(zip(rows["id"], zip(rows["a_hash"], rows["b_hash"], strict=True), strict=True))

    @cached_property
    def methods(self) -> dict[str, Preference]:
        own = self.scores.columns.intersection(["margin", "required", "min_pass_rate", "sampling"])
        firsts = self.scores.drop_duplicates("dimension")[["dimension", *own]].to_dict("records")
        tried = max(len(self.candidates), 1)
        shared = Preference(
            family=len(firsts) * tried, candidates=tried, n_resamples=self.n_resamples, seed=self.seed
        )
        return {
            row["dimension"]: replace(shared, **{n: row[n] for n in own if pd.notna(row[n])})
            for row in firsts
        }

    @cached_property
    def findings(self) -> dict[str, Finding]:
        found = {}
        for name, outcomes in self.by_dimension.items():
            metric = self.methods[name]
            found[name] = Ratio(metric).find(outcomes) if name in self.measures else find(outcomes, metric)
        for name, breakdown in self.breakdowns.items():
            found[name] = breakdown.applied(found[name])
        for name in self.matched_labels.objections:
            doubt = "people preferred the baseline, and nobody has labelled these answers and cases since"
            found[name] = replace(found[name], final=replace(found[name].final, doubt=doubt))
        return found

    @cached_property
    def breakdowns(self) -> dict[str, Breakdown]:
        """Each ``label`` dimension by class, and each ``fields`` dimension by field."""
        return breakdowns(self.scores, self.candidate, self.baseline)

    @cached_property
    def measures(self) -> dict[str, str]:
        """The dimensions that are judged by a ratio, and what each measures."""
        if "measure" not in self.scores:
            return {}
        rows = self.scores.drop_duplicates("dimension").dropna(subset="measure")
        return dict(zip(rows["dimension"], rows["measure"], strict=True))

    @property
    def qualities(self) -> list[str]:
        """The dimensions that are judged by preference."""
        return [name for name in self.by_dimension if name not in self.measures]

    @cached_property
    def side_by_side(self) -> list[str]:
        """The dimensions on which a judge read both answers at once."""
        alone = set(self.scores["dimension"][self.scores["against"].isna()].unique())
        return [name for name in self.qualities if name not in alone]

    @cached_property
    def _lengths(self) -> pd.DataFrame:
        """Each case's mean characters, for the candidate and the baseline."""
        outputs = self.outputs
        if outputs is None:
            return pd.DataFrame(columns=[self.candidate, self.baseline], dtype=float)
        sizes = outputs["text"].map(len, na_action="ignore").astype(float)
        lengths = sizes.groupby([outputs["id"], outputs["variant"]]).mean().unstack()
        return lengths[[self.candidate, self.baseline]].dropna()

    @cached_property
    def length(self) -> dict[str, LengthBias]:
        """For each dimension that is judged side by side and is not about length."""
        described = {dimension["id"]: dimension.get("description", "") for dimension in self.about.dimensions}
        found = {}
        for name in self.side_by_side if len(self._lengths) else []:
            outcomes = self.by_dimension[name]
            cases = np.column_stack([outcomes["value"], self._lengths.reindex(outcomes["id"])])
            usable = cases[~np.isnan(cases).any(axis=1)]
            if len(usable) and not _ABOUT_LENGTH.search(f"{name} {described.get(name, '')}"):
                found[name] = length_bias(*usable.T)
        return found

    @cached_property
    def _decided(self) -> Decision:
        seen = {name: finding.final for name, finding in self.findings.items()}
        for breakdown in self.breakdowns.values():
            seen |= breakdown.losses()
        return decide(seen, seen | {name: finding.worst for name, finding in self.findings.items()}, ANSWERED)

    @property
    def decision(self) -> str:
        """BETTER, WORSE, MIXED, TIED, INCONCLUSIVE or INSUFFICIENT_EVIDENCE."""
        return str(self._as_recorded.get("decision", self._decided.name))

    @property
    def _as_recorded(self) -> dict[str, Any]:
        return dict(self.recorded.get("candidates", {}).get(self.candidate, self.recorded))

    @property
    def reason(self) -> str:
        """The headline: what was decided, and why."""
        today = self._decided
        if self.decision != today.name:
            then = self._as_recorded["reason"]
            return f"{then} That was under an earlier rule. Today it is {today.name}: {today.reason}"
        sentences = [today.reason, self._verbosity()]
        if self.about.unconfirmed and today.no_worse:
            sentences.append("It cannot ship until it is confirmed on held-back cases.")
        return " ".join(filter(None, sentences))

    def _verbosity(self) -> str:
        """Judges like long answers, so a gain that comes with them may be no gain."""
        gains = [name for name in self.side_by_side if self.findings[name].raw.verdict == "BETTER"]
        new, old = self._lengths.sum()
        if not gains or not old or new <= old * (1 + _WORDIER):
            return ""
        adjusted = [
            f"{name} is about {percent(bias.adjusted)}, not {percent(self.findings[name].raw.value)}"
            for name in gains
            if (bias := self.length.get(name)) and bias.adjusted is not None
        ]
        longer = f"Its answers are {percent(new / old - 1)} longer, and judges favour length"
        return f"{longer}: at equal length, {'; '.join(adjusted)}." if adjusted else f"{longer}."

    def meets(self, requirement: str) -> bool:
        """Whether the evidence is there to ship, as "better" or as "no-worse"."""
        if self.about.unconfirmed or not self._decided.no_worse:
            return False
        # A saved run shows the decision that it had, so that must allow it too.
        allowed = {"BETTER", "TIED", "INCONCLUSIVE"} if requirement == "no-worse" else {"BETTER"}
        return {self.decision, self._decided.name} <= allowed

    @property
    def safe(self) -> bool:
        return all(finding.safe for finding in self.findings.values())

    @cached_property
    def summary(self) -> Frame:
        """One row for each dimension: counts, rates, interval and verdict."""
        return Frame([self.row(name) for name in self.findings])

    def row(self, name: str) -> dict[str, Any]:
        finding = self.findings[name]
        row = summary_row(name, self.by_dimension[name], finding)
        if name not in self.measures:
            return row
        old, new = (side.mean() if len(side) else np.nan for side in amounts(self.by_dimension[name]))
        ratio = finding.raw.value if finding.tally.counts.n else np.nan
        return row | {"preference": np.nan, "baseline_value": old, "candidate_value": new, "ratio": ratio}

    @cached_property
    def sides(self) -> dict[str, Side]:
        """The baseline's and the candidate's model, cost and time."""
        return {name: Side.of(self.run, name) for name in (self.baseline, self.candidate)}

    def verdicts(self) -> dict[str, Any]:
        """The decision and each dimension's figures, as JSON holds them."""
        by_dimension = {name: _dimension_json(self.row(name), found) for name, found in self.findings.items()}
        for name, breakdown in self.breakdowns.items():
            by_dimension[name] |= breakdown.to_dict()
        return {"decision": self.decision, "reason": self.reason, "by_dimension": without_nan(by_dimension)}


def summary_row(dimension: str, outcomes: pd.DataFrame, finding: Finding) -> dict[str, Any]:
    counts, raw = finding.tally.counts, finding.raw
    n = counts.n or float("nan")
    row = {
        "dimension": dimension,
        "n": counts.n,
        "n_cases": finding.tally.cases.n,
        "n_missing": finding.tally.n_missing,
        "wins": counts.wins,
        "ties": counts.ties,
        "losses": counts.losses,
        "candidate_win_rate": counts.wins / n,
        "baseline_win_rate": counts.losses / n,
        "tie_rate": counts.ties / n,
        "preference": raw.value,
        "ci_low": raw.low,
        "ci_high": raw.high,
        "margin": finding.metric.margin,
        "verdict": raw.verdict,
        "confirmed": bool(raw.confirmed),
        "safe": finding.safe,
        "flip_rate": finding.tally.flip_rate,
        "baseline_pass_rate": outcomes["baseline_pass"].mean(),
        "candidate_pass_rate": outcomes["candidate_pass"].mean(),
        "note": raw.note,
        "stopped": finding.metric.stop_reason,
    }
    if corrected := finding.corrected:
        row |= {"corrected_preference": corrected.value, "corrected_verdict": corrected.verdict}
        row |= {"corrected_ci_low": corrected.low, "corrected_ci_high": corrected.high}
    return row


def _dimension_json(row: dict[Any, Any], finding: Finding) -> dict[str, Any]:
    entry = {key: row[key] for key in row if not key.startswith(("dimension", "ci_", "corrected_"))}
    entry["ratio_ci95" if "ratio" in row else "candidate_ci95"] = [finding.raw.low, finding.raw.high]
    if finding.calibration and (corrected := finding.corrected):
        entry["calibration"] = {
            "preference": corrected.value,
            "ci95": [corrected.low, corrected.high],
            "kappa": finding.calibration.kappa[0],
            "n_labels": finding.calibration.n_labels,
            "verdict": corrected.verdict,
            "note": corrected.note,
        }
    return entry
