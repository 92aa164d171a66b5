"""Whether the judge can be trusted: its biases, and its agreement with people."""

from functools import cached_property

import pandas as pd

from promptlab.cases.cells import Frame
from promptlab.report.page import Block, Heading, Table, Text, count, percent
from promptlab.report.result import Presentable
from promptlab.stats.calibration import MIN_LABELS, Calibration, LengthBias, PositionBias, position_bias
from promptlab.stats.verdicts import MIN_CASES, MOSTLY_FLIPPING, Estimate
from promptlab.workflows.browsing import Browser
from promptlab.workflows.pair import Pair

_POOR_KAPPA = 0.4
_BIASES = {
    "Dimension": "{dimension}",
    "First answer won": "{first_won:.0%}",
    "Orders disagreed": "{flip_rate:.0%}",
    "Longer answer won": "{longer_won:.0%}",
    "Preference": "{preference:.0%}",
    "At equal length": "{length_adjusted:.0%}",
}


class Audit(Presentable):
    """The checks cost no calls: they read the verdicts that the judge already gave."""

    title = "Judge audit"

    def __init__(self, result: Pair, browser: Browser) -> None:
        self._result, self._browser, self.length = result, browser, result.length
        self._pairwise = {name: result.findings[name] for name in result.side_by_side}
        # Only a judge that reads both answers can favour a position.
        scores = result.scores[result.scores["dimension"].isin(result.side_by_side)]
        self.position = position_bias(scores["value"].to_numpy(float))
        self._positions: dict[str, PositionBias] = {
            str(name): position_bias(values.to_numpy(float))
            for name, values in scores.groupby("dimension", sort=False)["value"]
        }

    @cached_property
    def _flips(self) -> tuple[int, int, int]:
        """Cases where the orders disagreed, true ties, and all that the judge decided."""
        tallies = [finding.tally for finding in self._pairwise.values()]
        flipped, same = sum(t.n_flipped for t in tallies), sum(t.n_identical for t in tallies)
        ties, judged = sum(t.cases.ties for t in tallies) - same, sum(t.cases.n for t in tallies) - same
        return flipped, max(ties - flipped, 0), judged

    @property
    def judges_itself(self) -> list[str]:
        """The sides whose model is also the judge."""
        result, outputs = self._result, self._result.outputs
        if not result.about.judge or outputs is None:
            return []
        judged = set(result.scores["judge"].dropna())
        sides = []
        for side in (result.baseline, result.candidate):
            answered = set(outputs["model"][outputs["variant"] == side].dropna())
            named = result.about.models.get(side, {}).get("name") == result.about.judge["name"]
            # One model can be reached under several names, and its replies then name the same version.
            if (answered & judged) if answered and judged else named:
                sides.append(side)
        return sides

    @property
    def offers_probability(self) -> bool:
        """Whether our own judge, giving its reason first, mostly flipped on some dimension."""
        judge, tallies = self._result.about.judge, [finding.tally for finding in self._pairwise.values()]
        if not judge:
            return False
        from promptlab.graders.judge import by_probability

        flips = any(t.cases.n - t.n_identical >= MIN_CASES and t.flip_rate > MOSTLY_FLIPPING for t in tallies)
        return flips and not by_probability(judge["name"], judge.get("verdict"))

    @cached_property
    def warnings(self) -> list[str]:
        found, (flipped, _, judged) = [], self._flips
        if self.position.marked:
            found.append(
                f"Position bias: the answer shown first won {percent(self.position.first_rate)} of verdicts. "
                "Judging both orders cancels the lean, but such a judge misses real differences."
            )
        else:
            # Among sound dimensions, one where the judge only guesses would not move the pooled rate.
            found += [
                f"Position bias on {name}: the answer shown first won {percent(bias.first_rate)} of verdicts."
                for name, bias in self._positions.items()
                if bias.marked
            ]
        if judged >= MIN_CASES and flipped / judged > MOSTLY_FLIPPING:
            found.append(
                f"The judge's flip rate is {percent(flipped / judged)}: "
                "most of its verdicts changed with the order."
            )
        if self.offers_probability:
            found.append("Set the judge's `verdict: probability`, which decides most of the cases that flip.")
        found += [
            f"Length bias on {name}: the longer answer won {percent(bias.longer_rate)} of decided cases. "
            f"The preference is {percent(self._pairwise[name].raw.value)} as judged, "
            f"and about {percent(bias.adjusted)} at equal length."
            for name, bias in self.length.items()
            if bias.marked and bias.adjusted is not None
        ]
        found += [
            f"On {name} the judge agrees poorly with people (kappa {calibration.kappa[0]:.2f}). "
            "Go by the corrected verdict."
            for name, finding in self._result.findings.items()
            if (calibration := finding.calibration)
            and calibration.n_labels >= MIN_LABELS
            and calibration.kappa[0] < _POOR_KAPPA
        ]
        if sides := self.judges_itself:
            which = f"one of the competing models, that of {sides[0]}"
            if len(sides) > 1:
                which = "the model under test"
            found.append(f"The judge is {which}, and models favour their own style. Set another `judge`.")
        return found

    def brief(self) -> list[Block]:
        """One quiet line, unless something is wrong."""
        (flipped, ties, judged), parts = self._flips, []
        if self.position.n:
            parts.append(f"the first answer won {percent(self.position.first_rate)}")
        if judged:
            parts.append(f"flip rate {percent(flipped / judged)}, true ties {percent(ties / judged)}")
        if decided := [bias for bias in self.length.values() if bias.n]:
            longer = sum(bias.longer_rate * bias.n for bias in decided) / sum(bias.n for bias in decided)
            parts.append(
                f"the longer answer won {percent(longer)}, which is a bias only if length is no merit"
            )
        line = [Text(f"Judge checks: {'; '.join(parts)}.", "quiet")] if parts else []
        return [*(Text(warning, "warning") for warning in self.warnings), *line]

    @property
    def summary(self) -> pd.DataFrame:
        """One row for each dimension that is judged side by side."""
        nan = float("nan")
        rows = []
        for name, finding in self._pairwise.items():
            first = self._positions[name].first_rate
            bias = self.length.get(name, LengthBias(nan, 0, None, False))
            adjusted = nan if bias.adjusted is None else bias.adjusted
            rows.append((name, first, finding.tally.flip_rate, bias.longer_rate, finding.raw.value, adjusted))
        names = ["dimension", "first_won", "flip_rate", "longer_won", "preference", "length_adjusted"]
        return Frame(rows, columns=names)

    @property
    def disagreements(self) -> pd.DataFrame:
        """The labelled cases where people and the judge differ, with the judge's reasons."""
        rows = self._disputed()
        return self._browser.table(rows).assign(label=rows["label"].tolist())

    def _disputed(self) -> pd.DataFrame:
        rows = self._browser.labelled
        return rows[rows["label"].notna() & (rows["label"] != rows["outcome"])]

    def biases(self) -> list[Block]:
        if not self._pairwise:
            return [Text("Each answer was graded alone, so the order could not sway a verdict.", "quiet")]
        even = "With no position bias, the first answer wins about 50%."
        why = "“At equal length” needs the answers, and ten cases each way where either side is the longer."
        return [Table.of(self.summary.to_dict("records"), _BIASES), Text(f"{even} {why}", "quiet")]

    def agreement(self, *, full: bool) -> list[Block]:
        blocks: list[Block] = []
        for name, finding in self._result.findings.items():
            if finding.calibration and finding.corrected:
                blocks += _agreement(name, finding.calibration, finding.corrected)
        if not blocks:
            remedy = f"{MIN_LABELS} random labels on a dimension correct its verdict."
            blocks.append(Text(f"No person has checked this judge. {remedy}", "quiet"))
        blocks += [Text(note, "quiet") for note in self._result.matched_labels.notes]
        if len(disputed := self._disputed()):
            blocks += [
                Heading("Where people disagree with the judge"),
                self._browser.listed(disputed, full=full),
            ]
        return blocks

    def blocks(self, *, full: bool) -> list[Block]:
        warnings = [Text(warning, "warning") for warning in self.warnings]
        return [*warnings, *self.biases(), *self.agreement(full=full)]


def _agreement(dimension: str, calibration: Calibration, corrected: Estimate) -> list[Block]:
    kappa = "undefined"
    if pd.notna(calibration.kappa[0]):
        kappa = "{:.2f} ({:.2f} to {:.2f})".format(*calibration.kappa)
    agreement = "{:.0%} ({:.1%}–{:.1%})".format(*calibration.agreement)
    winners = ["candidate", "tie", "baseline"]
    cells = [
        [f"Judge: {winner}", *(f"{n:.0f}" for n in row)]
        for winner, row in zip(winners, calibration.confusion, strict=True)
    ]
    return [
        Heading(f"Agreement with people on {dimension}"),
        Text(
            f"{count(calibration.n_labels, 'label')}: agreement {agreement}, Cohen's kappa {kappa}. "
            f"Corrected preference {corrected.value:.1%} ({corrected.low:.1%}–{corrected.high:.1%}): "
            f"{corrected.verdict}. {corrected.note}"
        ),
        Table(["Winner", *(f"People: {winner}" for winner in winners)], cells),
    ]
