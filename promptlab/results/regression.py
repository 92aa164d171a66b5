"""The result of the gate: similarity scores, their checks and the decision."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from promptlab.files import StrPath
from promptlab.frames import Frame
from promptlab.inputs.cells import as_text
from promptlab.inputs.settings import Thresholds
from promptlab.report.exports import JUnitCase, csv_text, junit_text
from promptlab.report.page import Block
from promptlab.results.about import About
from promptlab.results.base import Presentable, number, written
from promptlab.results.method import outage
from promptlab.stats.drift import Check, Outcome, ks_gap, run_checks, worst
from promptlab.stats.verdicts import too_many_missing

BORDERLINE = 0.05

_EXIT_CODES = {"PASS": 0, "COULD_NOT_EVALUATE": 1, "BLOCK": 2, "REVIEW": 3}


@dataclass(frozen=True, eq=False, repr=False)
class RegressionRun(Presentable):
    """One run of the gate. ``scored`` has a row for each question, with its answer and the judge's reply."""

    scored: pd.DataFrame
    thresholds: Thresholds
    about: About = field(default_factory=About)
    judge_prompt_hash: str = ""
    baseline: "RegressionRun | None" = None
    accepted: dict[str, str] | None = None
    """The time, the reviewer's note and the decision that it cleared, once this run is a baseline."""
    path: Path | None = None
    """Where the run is saved."""

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"QA release gate · {self.about.experiment}"

    def with_thresholds(self, **changes: float | None) -> "RegressionRun":
        """The same scores, decided again under other thresholds. It makes no call."""
        return replace(self, thresholds=Thresholds(**self.thresholds.written() | changes))

    @cached_property
    def scores(self) -> "pd.Series[float]":
        """By question id; NaN is unscored."""
        return self.scored.set_index("id")["similarity_score"].astype(float)

    @property
    def mean(self) -> float:
        return float(self.scores.mean())

    @property
    def median(self) -> float:
        return float(self.scores.dropna().median())

    @property
    def std(self) -> float:
        return float(self.scores.std())

    @property
    def ks(self) -> float | None:
        if self._before is None or not self._before.count() or not self.scores.count():
            return None
        return ks_gap(self._before.dropna().to_numpy(float), self.scores.dropna().to_numpy(float))[0]

    @cached_property
    def _earlier(self) -> pd.DataFrame:
        """The baseline's rows, under the ids that their questions have now. Ids can be renumbered."""
        old = self.baseline.scored if self.baseline else self.scored[:0]
        then, now = ([" ".join(text.split()) for text in frame["question"]] for frame in (old, self.scored))
        current, repeated = dict(zip(self.scored["id"], now, strict=True)), Counter(then) | Counter(now)
        moved = {question: case for case, question in current.items() if repeated[question] == 1}
        # A question that has gone gets an id that pairs with nothing.
        ids = [
            case if current.get(case) == question else moved.get(question, f"{case}\0")
            for case, question in zip(old["id"], then, strict=True)
        ]
        return old.drop(columns="id").set_axis(ids)

    @property
    def _before(self) -> "pd.Series[float] | None":
        comparable = self.baseline is not None and self._same_judge.outcome == "PASS"
        return self._earlier["similarity_score"].astype(float) if comparable else None

    @cached_property
    def judge(self) -> tuple[str, str, frozenset[str]]:
        """The judge's name, the hash of its prompt, and the versions that it replied as."""
        name = (self.about.judge or {}).get("name", "")
        # The local judge reads no prompt, so a new wording of ours must not retire its baselines.
        prompt = "none" if name == "local" else self.judge_prompt_hash
        return name, prompt, frozenset(self.scored["judge"].dropna())

    @cached_property
    def _same_judge(self) -> Check:
        ours, theirs = self.judge, (self.baseline or self).judge
        same = ours[:2] == theirs[:2] and ours[2] <= theirs[2]
        new, old = (
            f"{name} ({', '.join([*sorted(versions), f'prompt {prompt}'])})"
            for name, prompt, versions in (ours, theirs)
        )
        reason = (
            f"Another judge scored the baseline: {old}, against {new} now. Go back to that judge, "
            "or review this run and make it the baseline with `promptlab accept`."
        )
        return Check(
            "Judge", ours[0], "the baseline's judge", "PASS" if same else "COULD_NOT_EVALUATE", reason
        )

    @cached_property
    def checks(self) -> list[Check]:
        """Every check, with its value and its threshold."""
        checks = run_checks(self.scores, self._before, self.thresholds)
        if self.baseline:
            checks.append(self._same_judge)
        failed = self.scored.set_index("id")["failed"].astype(bool)
        failed &= ~failed.index.isin(self._earlier.index[self._earlier["failed"].astype(bool)])
        if failed.any() and worst(checks) != "COULD_NOT_EVALUATE":
            harsher = run_checks(self.scores.mask(failed, 0.0), self._before, self.thresholds)
            why = " ".join(check.reason for check in harsher if check.outcome != "PASS")
            value = f"{failed.sum()} unanswered"
            reason = f"With the {value} counted as zeros: {why}"
            checks.append(
                Check("Unanswered as zeros", value, "the checks must still pass", worst(harsher), reason)
            )
        return checks

    @property
    def decision(self) -> Outcome:
        """PASS, REVIEW, BLOCK or COULD_NOT_EVALUATE."""
        return worst(self.checks)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.decision]

    @property
    def calls_failed(self) -> bool:
        """Whether over 10% of the pairs are unscored."""
        return too_many_missing(int(self.scores.isna().sum()), int(self.scores.count()))

    @property
    def reasons(self) -> list[str]:
        failing = sorted(
            (c for c in self.checks if c.outcome != "PASS"), key=lambda c: c.outcome != self.decision
        )
        reasons = [check.reason for check in failing] or ["Every check is within its threshold."]
        if self.calls_failed:
            reasons.insert(0, outage(self.scored))
        if self.baseline:
            paired, n = int(self.scores.index.isin(self._earlier.index).sum()), len(self.scores)
            partial = f"Only {paired} of these {n} questions are in the baseline and compared with it."
            return [*reasons, partial] if too_many_missing(n - paired, paired) else reasons
        checked = "the mean is" if self.thresholds.max_flagged is None else "the mean and max_flagged are"
        return [*reasons, f"There is no baseline, so only {checked} checked, and not the change over time."]

    @property
    def acceptance(self) -> str:
        """What was accepted, for whoever accepted it."""
        decision = (self.accepted or {}).get("decision", self.decision)
        unscored = int(self.scores.isna().sum())
        told = f"That run was decided {decision}, with a mean of {self.mean:.3f} and {unscored} unscored."
        low = " Its mean is below min_mean, so runs like it will still be blocked."
        return told + low * (self.mean < self.thresholds.min_mean)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The scored rows, with the threshold's drift flag and the baseline's answer and score."""
        frame = self.scored.reset_index(drop=True)
        flagged = self.scores.to_numpy() < self.thresholds.acceptable_variance
        before = self._earlier.reindex(frame["id"])
        why = [
            as_text(own) or as_text(general)
            for own, general in zip(frame["drift_reason"], frame["justification"], strict=True)
        ]
        frame = frame.assign(
            drift_flag=flagged,
            drift_reason=pd.Series(why, dtype=object).where(flagged, None),
            baseline_answer=before["answer"].to_numpy(),
            baseline_score=before["similarity_score"].to_numpy(float) if self._before is not None else np.nan,
        )
        return Frame(frame.assign(drop=frame["baseline_score"] - self.scores.to_numpy()))

    @cached_property
    def queue(self) -> pd.DataFrame:
        """What to read: unanswered pairs, then flagged and borderline ones, biggest drop first."""
        pairs, scores = self.pairs, self.scores.to_numpy()
        near = scores < round(self.thresholds.acceptable_variance + BORDERLINE, 9)
        failed = pairs["failed"].to_numpy(bool)
        # A pair with a score can still be unanswered on one of its repeats.
        kinds = {
            "unscored": np.isnan(scores),
            "drifted": pairs["drift_flag"].to_numpy(bool),
            "unanswered": failed,
            "borderline": near,
        }
        status = np.select(list(kinds.values()), list(kinds), "")
        drop = pairs["drop"].fillna(1 - pairs["similarity_score"]).to_numpy(float)
        order = np.lexsort([scores, -drop, ~failed])
        queue = pairs.assign(status=status).iloc[order]
        return queue[queue["status"] != ""]

    def figures(self) -> dict[str, Any]:
        return {
            "decision": self.decision,
            "n": int(self.scores.count()),
            "n_missing": int(self.scores.isna().sum()),
            **{name: number(getattr(self, name)) for name in ("mean", "median", "std")},
            "ks": self.ks,
            "reasons": self.reasons,
            "checks": [
                {key: getattr(c, key) for key in ("name", "value", "threshold", "outcome")}
                for c in self.checks
            ],
        }

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        shown = self.pairs[
            ["id", "similarity_score", "justification", "drift_flag", "drift_reason", "error"]
        ].astype(object)
        shown["drift_flag"] = shown["drift_flag"].where(shown["similarity_score"].notna())
        pairs = shown.where(shown.notna(), None).to_dict("records")
        return self.figures() | {
            "pairs": pairs,
            "spend": self.about.spend,
            "notes": self.about.notes,
            "run": self.path and str(self.path),
        }

    def to_csv(self, path: StrPath | None = None) -> str:
        return written(csv_text(self.pairs), path)

    def to_junit(self, path: StrPath | None = None) -> str:
        """A test for each check, so the suite fails exactly when the gate does, and the queue as output."""
        kinds = {"PASS": None, "COULD_NOT_EVALUATE": "error"}
        cases: list[JUnitCase] = [
            (
                c.name,
                kinds.get(c.outcome, "failure"),
                f"{c.value}; needs {c.threshold}. {c.reason * (c.outcome != 'PASS')}".strip(),
            )
            for c in self.checks
        ]
        cases += [
            (
                f"{row['id']} ({row['status']})",
                None,
                as_text(row["error"]) or f"{row['similarity_score']:.2f}: {row['justification']}",
            )
            for row in self.queue.to_dict("records")
        ]
        return written(junit_text("promptlab gate", cases), path)

    def blocks(self, *, full: bool) -> list[Block]:
        from promptlab.results.regression_page import page

        return page(self, full=full)
