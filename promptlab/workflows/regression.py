"""The result of the gate: similarity scores, their checks, the decision and the page."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from promptlab.cases.cells import Frame, as_text
from promptlab.errors import listing
from promptlab.files import StrPath
from promptlab.graders.judge import SIMILARITY
from promptlab.inputs.settings import Thresholds
from promptlab.local.prose import added_claims
from promptlab.report.page import Badge, Banner, Block, Card, Cards, Facts, Heading, Plots, Table, Text, count
from promptlab.report.plain import JUNIT_KINDS, csv_text, junit_text
from promptlab.report.result import CARDS_IN_BRIEF, drawing, without_nan, written
from promptlab.run.record import Result
from promptlab.run.store import Saved
from promptlab.stats.drift import SEVERITY, Check, beside, dimension_check, fallen, ks_gap, run_checks, worst
from promptlab.stats.verdicts import too_many_missing

BORDERLINE = 0.05
ASKED_AGAIN = "(asked again)"
"""The variant whose answers are the fresh chances of questions that fell."""

_EXIT_CODES = {"PASS": 0, "COULD_NOT_EVALUATE": 1, "BLOCK": 2, "REVIEW": 3}
_ZEROS, _DROP = "Unscored as zeros", "Drop on the same questions"
# By check, where its own reason is too technical to lead with. The figures are the table's.
_HEADLINES = {
    "Mean": "The answers are too far from the references: the mean score is {value}, and needs {threshold}.",
    _DROP: "The same questions score lower than in the baseline.",
    "KS statistic": "The scores have shifted from the baseline's.",
    "Growth of the spread": "The scores are less even than the baseline's.",
    "Judge": "Another judge scored the baseline, so the two runs cannot be compared.",
    _ZEROS: "It cannot pass with {value} unscored, since an answer that nobody scored may be wrong.",
}
_SCORES = ("baseline_score", "similarity_score")
_ANSWERS = {"baseline_answer": "Baseline answer", "answer": "New answer"}
_NOTES = {"drift_reason": "Drift", "justification": "Judge", "faults": "Fails", "error": "Error"}


@dataclass(frozen=True, eq=False, repr=False)
class RegressionRun(Result):
    """One run of the gate, beside its baseline."""

    thresholds: Thresholds
    judge_prompt_hash: str = ""
    baseline: RegressionRun | None = None
    acceptances: list[dict[str, str]] = field(default_factory=list)
    """Each time that it became the baseline: when, the reviewer's note, and the decision that it cleared."""

    @classmethod
    def opened(cls, saved: Saved, **more: Any) -> RegressionRun:
        settings: dict[str, Any] = saved.settings | {"thresholds": Thresholds(**saved.settings["thresholds"])}
        baseline = cls.opened(saved.baseline) if saved.baseline else None
        return cls(saved.run, baseline=baseline, recorded=saved.result, **settings, **more)

    def to_saved(self) -> Saved:
        settings = {
            "thresholds": self.thresholds.model_dump(),
            "judge_prompt_hash": self.judge_prompt_hash,
            "acceptances": self.acceptances,
        }
        baseline = self.baseline.to_saved() if self.baseline else None
        return Saved("gate", self.run, self.recorded or self.figures(), settings, baseline=baseline)

    @property
    def title(self) -> str:  # type: ignore[override]
        return f"QA release gate · {self.about.experiment}"

    @property
    def accepted(self) -> dict[str, str] | None:
        return self.acceptances[-1] if self.acceptances else None

    def with_thresholds(self, **changes: float | None) -> RegressionRun:
        """The same scores, decided again under other thresholds. It makes no call."""
        thresholds = Thresholds.parse(self.thresholds.written() | changes, "Thresholds")
        if thresholds.written() == self.thresholds.written():
            return self
        return replace(self, thresholds=thresholds, recorded={})

    def _similarities(self, *, asked_again: bool = False) -> pd.DataFrame:
        scores = self.run.scores[self.run.scores["dimension"] == SIMILARITY.id]
        return scores[(scores["variant"] == ASKED_AGAIN) == asked_again]

    @cached_property
    def scored(self) -> pd.DataFrame:
        """A row for each question. Its score is the mean over the repeats, and the rest is from the worst."""
        assert self.cases is not None and self.outputs is not None
        rows = self._similarities()
        shown = rows.sort_values("value", kind="stable").drop_duplicates("id")
        answers = self.outputs.drop(columns=["error", "messages", "time"], errors="ignore")
        shown = shown[["id", "variant", "repeat", "reason", "metadata", "judge", "dropped"]].merge(answers)
        frame = self.cases.rename(columns={"input": "question"}).merge(shown, how="left", validate="1:1")
        by_question = rows.groupby("id").agg({"value": "mean", "error": "first", "failed": "any"})
        # The mean of equal scores can differ from them by rounding, which KS would see as a shift.
        frame["similarity_score"] = frame["id"].map(by_question["value"].round(9))
        frame["drift_reason"] = frame["metadata"].map(lambda found: found["drift_reason"] or None, "ignore")
        frame["error"] = frame["id"].map(by_question["error"])
        frame["failed"] = frame["id"].map(by_question["failed"]).astype(bool)
        frame = frame.rename(columns={"text": "answer", "reason": "justification"})
        return Frame(frame.drop(columns=["variant", "repeat", "metadata"]))

    @cached_property
    def scores(self) -> pd.Series[float]:
        """By question id; NaN is unscored."""
        return self.scored.set_index("id")["similarity_score"]

    @cached_property
    def _with_zeros(self) -> pd.Series[float]:
        rows = self._similarities()
        return rows["value"].fillna(0).groupby(rows["id"], sort=False).mean().round(9)

    @property
    def n_missing(self) -> int:
        return int(self.scores.isna().sum())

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
    def _ids_now(self) -> dict[str, str]:
        """The id that each of the baseline's questions has now. Ids can be renumbered."""
        old = self.baseline.scored if self.baseline else self.scored[:0]
        then, now = ([" ".join(text.split()) for text in frame["question"]] for frame in (old, self.scored))
        current, repeated = dict(zip(self.scored["id"], now, strict=True)), Counter(then) | Counter(now)
        moved = {question: case for case, question in current.items() if repeated[question] == 1}
        # A question that has gone gets an id that pairs with nothing.
        return {
            case: case if current.get(case) == question else moved.get(question, f"{case}\0")
            for case, question in zip(old["id"], then, strict=True)
        }

    @cached_property
    def _comparable(self) -> RegressionRun | None:
        return self.baseline if self._same_judge.outcome == "PASS" else None

    @cached_property
    def _before(self) -> pd.Series[float] | None:
        return self._comparable.scores.rename(self._ids_now) if self._comparable else None

    @cached_property
    def _same_judge(self) -> Check:
        runs = (self, self.baseline or self)
        name, old_name = ((run.about.judge or {}).get("name", "") for run in runs)
        prompt, old_prompt = (run.judge_prompt_hash or "none" for run in runs)
        versions, old_versions = (sorted(set(run.scored["judge"].dropna())) for run in runs)
        same = (name, prompt) == (old_name, old_prompt) and set(versions) <= set(old_versions)
        reason = (
            f"Another judge scored the baseline: {old_name} ({', '.join(old_versions)}, prompt {old_prompt}),"
            f" against {name} ({', '.join(versions)}, prompt {prompt}) now. Go back to that judge, "
            "or review this run and make it the baseline with `promptlab accept`."
        )
        return Check("Judge", name, "the baseline's judge", "PASS" if same else "COULD_NOT_EVALUATE", reason)

    @cached_property
    def _recovered(self) -> set[str]:
        best = self._similarities(asked_again=True).groupby("id")["value"].max().dropna()
        if self._before is None:
            return set()
        return set(best.index) - set(fallen(best, self._before, self.thresholds))

    @property
    def still_down(self) -> list[str]:
        """The questions that fell, or are now unscored, and that no fresh answer has brought back up."""
        fell = [] if self._before is None else fallen(self._with_zeros, self._before, self.thresholds)
        return [question for question in fell if question not in self._recovered]

    @cached_property
    def checks(self) -> list[Check]:
        """Every check, with its value and its threshold."""
        checks = run_checks(self.scores, self._before, self.thresholds, self._recovered)
        if self.baseline:
            checks.append(self._same_judge)
        unscored = self._similarities()["value"].isna().sum()
        if unscored and worst(checks) != "COULD_NOT_EVALUATE":
            before = self._comparable._with_zeros.rename(self._ids_now) if self._comparable else None
            harsher = run_checks(self._with_zeros, before, self.thresholds, self._recovered)
            outcome = worst(harsher)
            why = next(check.reason for check in harsher if check.outcome == outcome)
            reason = f"With the {unscored} unscored counted as zeros: {why}"
            checks.append(Check(_ZEROS, f"{unscored}", "a pass with them as zeros", outcome, reason))
        if added := self._additions:
            reason = (
                f"{len(added)} of the answers gained a claim that no reference has, and the local judge "
                f"cannot tell if it is true: {listing(added, 5)}."
            )
            checks.append(Check("Added claims", f"{len(added)}", "none", "REVIEW", reason))
        return [*checks, *map(self._check_dimension, self.about.dimensions)]

    @cached_property
    def _additions(self) -> list[str]:
        """Questions whose answers gained a claim. The local judge sees only if the reference is stated."""
        if not self._comparable or (self.about.judge or {}).get("name") != "local":
            return []
        before = self._comparable.scored.set_index("id")["answer"].rename(self._ids_now).dropna().to_dict()
        found = []
        for case, answer, references in self.scored[["id", "answer", "references"]].dropna().to_numpy():
            old = before.get(case, answer)
            if old != answer and added_claims(old, answer, references):
                found.append(case)
        return found

    def _check_dimension(self, dimension: dict[str, Any]) -> Check:
        name, before = dimension["id"], pd.Series(dtype=float)
        if self.baseline and dimension in self.baseline.about.dimensions:
            before = self.baseline._marks(name).groupby("id")["value"].mean().rename(self._ids_now)
        required, floor = dimension.get("required", False), dimension.get("min_pass_rate")
        return dimension_check(name, self._marks(name), before, required=required, floor=floor)

    def _marks(self, dimension: str) -> pd.DataFrame:
        return self.run.marks[self.run.marks["dimension"] == dimension]

    @property
    def decision(self) -> str:
        """PASS, REVIEW, BLOCK or COULD_NOT_EVALUATE."""
        return str(self.recorded.get("decision", worst(self.checks)))

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.decision] or _EXIT_CODES[worst(self.checks)]

    @property
    def calls_failed(self) -> bool:
        """Whether over 10% of the pairs are unscored."""
        return too_many_missing(self.n_missing, len(self.scores) - self.n_missing)

    @property
    def reasons(self) -> list[str]:
        today = worst(self.checks)
        failing = sorted((c for c in self.checks if c.outcome != "PASS"), key=lambda c: c.outcome != today)
        reasons = [check.reason for check in failing] or ["Every check is within its threshold."]
        if self.decision != today:
            change = f"That was under an earlier rule. Today it is {today}: {reasons[0]}"
            return [*self.recorded["reasons"], change]
        if self.calls_failed:
            reasons.insert(0, self.outage)
        if not self.baseline:
            checked = "the mean is" if self.thresholds.max_flagged is None else "the mean and max_flagged are"
            reasons.append(f"There is no baseline, so only {checked} checked, and not the change over time.")
            return reasons
        paired, n = int(self.scores.index.isin(self._ids_now.values()).sum()), len(self.scores)
        if too_many_missing(n - paired, paired):
            reasons.append(f"Only {paired} of these {n} questions are in the baseline and compared with it.")
        return reasons

    @property
    def acceptance(self) -> str:
        """What was accepted, for whoever accepted it."""
        decision = (self.accepted or {}).get("decision", self.decision)
        told = (
            f"That run was decided {decision}, with a mean of {self.mean:.3f} and {self.n_missing} unscored."
        )
        if blocks := [check.reason for check in self.checks if check.outcome == "BLOCK"]:
            return f"{told} Runs like it will still be blocked. {blocks[0]}"
        return told

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The scored rows, with the drift flag, the dimensions that they fail, and the baseline's answer."""
        frame = self.scored
        flagged = frame["similarity_score"] < self.thresholds.acceptable_variance
        answers = (self.baseline or self).scored.set_index("id")["answer"].rename(self._ids_now)
        scores = self.run.scores
        others = scores[(scores["dimension"] != SIMILARITY.id) & (scores["value"] != 1)]
        faults = [
            f"{r['dimension']}: {as_text(r['error']) or r['reason']}" for r in others.to_dict("records")
        ]
        frame = frame.assign(
            drift_flag=flagged,
            drift_reason=frame["drift_reason"].astype(object).fillna(frame["justification"]).where(flagged),
            faults=frame["id"].map(pd.Series(faults, others["id"], object).groupby(level=0).agg("\n".join)),
            baseline_answer=frame["id"].map(answers) if self.baseline else None,
            baseline_score=np.nan if self._before is None else frame["id"].map(self._before),
        )
        return Frame(frame.assign(drop=frame["baseline_score"] - frame["similarity_score"]))

    @cached_property
    def queue(self) -> pd.DataFrame:
        """What to read: pairs with no answer or no score, then the flagged ones, biggest drop first."""
        pairs, scores = self.pairs, self.pairs["similarity_score"]
        missed = {check.name for check in self.checks if check.outcome != "PASS"}
        kinds = {
            "unscored": scores.isna(),
            "drifted": pairs["drift_flag"],
            # A pair with a score can still be unanswered on one of its repeats.
            "unanswered": pairs["failed"] | pairs["error"].notna(),
            "failing": pairs["faults"].notna(),
            "added": pairs["id"].isin(self._additions),
            "borderline": scores < round(self.thresholds.acceptable_variance + BORDERLINE, 9),
            # A run can fail on many small steps, none of which crosses a limit of its own.
            "dropped": (pairs["drop"] > 0) & bool(missed & {_DROP, "KS statistic", "Growth of the spread"}),
            "low": (scores < self.thresholds.min_mean) & ("Mean" in missed),
        }
        status = np.select(list(kinds.values()), list(kinds), "")
        order = np.lexsort(
            [scores, -pairs["drop"].fillna(1 - scores), ~kinds["failing"], ~kinds["unanswered"]]
        )
        queue = pairs.assign(status=status).iloc[order]
        return queue[queue["status"] != ""]

    def figures(self) -> dict[str, Any]:
        checks = [
            {key: getattr(c, key) for key in ("name", "value", "threshold", "outcome")} for c in self.checks
        ]
        return {
            "decision": self.decision,
            "n": int(self.scores.count()),
            "n_missing": self.n_missing,
            **without_nan({"mean": self.mean, "median": self.median, "std": self.std, "ks": self.ks}),
            "reasons": self.reasons,
            "checks": checks,
        }

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        columns = ["id", "similarity_score", "justification", "drift_flag", "drift_reason", "faults", "error"]
        shown = self.pairs[columns].astype(object)
        shown["drift_flag"] = shown["drift_flag"].where(shown["similarity_score"].notna())
        return self.figures() | {
            "pairs": without_nan(shown.to_dict("records")),
            "spend": self.about.spend,
            "notes": self.about.notes,
            "run": self.path and str(self.path),
        }

    def to_csv(self, path: StrPath | None = None) -> str:
        return written(csv_text(self.pairs), path)

    def to_junit(self, path: StrPath | None = None) -> str:
        """A test for each check, so the suite fails exactly when the gate does."""
        cases = []
        for check in self.checks:
            kind, figures = (
                JUNIT_KINDS[_EXIT_CODES[check.outcome]],
                f"{check.value}; needs {check.threshold}.",
            )
            cases.append((check.name, kind, f"{figures} {check.reason}" if kind else figures))
        return written(junit_text("promptlab gate", cases), path)

    def blocks(self, *, full: bool) -> list[Block]:
        blocks = [*self.verdict(), *self.plot()]
        if total := len(self.queue):
            cards = Cards(self.cards(0, None if full else CARDS_IN_BRIEF), total, searchable=full)
            blocks += [Heading(f"Review queue: {count(total, 'pair')}"), cards]
        if not full:
            return [*blocks, *self.spent()]
        facts = [*self.facts(), ("Judge's prompt", f"hash {self.judge_prompt_hash or 'none'}")]
        if self.baseline:
            facts.append(("Baseline", f"the run of {self.baseline.about.when}"))
            notes = [acceptance["note"] for acceptance in self.baseline.acceptances]
            facts += [("Accepted with the note", note) for note in notes if note]
        return [*blocks, Heading("Method"), Facts(facts)]

    def verdict(self) -> list[Block]:
        """The decision in a sentence, then every check with the failing ones first, then the detail."""
        checks = sorted(self.checks, key=lambda check: -SEVERITY.index(check.outcome))
        first, reasons = checks[0], self.reasons
        headline = reasons[0]
        if first.name in _HEADLINES and headline == first.reason:
            headline = _HEADLINES[first.name].format(value=first.value, threshold=first.threshold)
        elif headline == self.outage:
            headline = "Too many pairs have no score for the gate to decide."
        details = [check.reason for check in checks if check.reason in reasons and check.reason != headline]
        warnings = [reason for reason in reasons if reason not in [headline, *details]]
        if self.n_missing and not self.calls_failed:
            unscored = count(self.n_missing, "pair")
            warnings.append(f"Unscored: {unscored}. The commonest error: {self.commonest_error}")
        rows: list[list[str | Badge]] = []
        for check in checks:
            # The long name would push the table off a phone.
            outcome = "unknown" if check.outcome == "COULD_NOT_EVALUATE" else check.outcome
            rows.append([check.name, Badge(outcome), f"{check.value}; needs {check.threshold}"])
        figures = f"Mean {self.mean:.3f}, median {self.median:.3f}, standard deviation {self.std:.3f}."
        return [
            Banner(Badge(self.decision), headline),
            *(Text(text, "warning") for text in [*warnings, *self.about.notes]),
            Table(["Check", "Result", "Value"], rows),
            *(Text(text, "quiet") for text in details),
            *([Text(figures, "quiet")] if self.scores.count() else []),
        ]

    def plot(self) -> list[Block]:
        new = self.scores.dropna().to_numpy(float)
        old = None if self._before is None else self._before.dropna().to_numpy(float)
        limit = self.thresholds.acceptable_variance
        chart = drawing(
            lambda plots, ax: plots.distributions(new, old, limit, ax), 5, "The distributions of scores"
        )
        return [Plots([chart])] if len(new) else []

    def cards(self, start: int, stop: int | None) -> list[Card]:
        """A part of the queue."""
        rows = self.queue.iloc[start:stop].to_dict("records")
        return [_card(row, self.thresholds.acceptable_variance) for row in rows]


def _card(row: dict[Any, Any], limit: float) -> Card:
    old, new = (beside(row[key], limit, 2) if as_text(row[key]) else "" for key in _SCORES)
    tag = (Badge(row["status"]), f"{old} → {new or 'none'}" if old else new)
    sides = [("Reference", "\nor: ".join(row["references"]))]
    sides += [(label, row[key]) for key, label in _ANSWERS.items() if isinstance(row[key], str)]
    # The judge's reason for drift is often its justification too, and is then shown once.
    labels = {as_text(row[key]): label for key, label in _NOTES.items()}
    notes = [(label, text) for text, label in labels.items() if text]
    return Card(row["id"], [tag], [("Question", row["question"])], sides, notes)
