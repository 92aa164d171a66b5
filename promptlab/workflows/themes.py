"""Themes as they are kept and shown, and the next step that fits a verdict."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from promptlab.files import digest
from promptlab.report.page import Block, Heading, Quote, Table, Text, percent
from promptlab.run.store import DAMAGE
from promptlab.stats.verdicts import MIN_CASES, MOSTLY_FLIPPING
from promptlab.workflows.pair import Pair


@dataclass(frozen=True)
class Theme:
    """A fault that some answers show. ``ci95`` is of the difference, or with one prompt, of its rate."""

    name: str
    description: str
    baseline_rate: float | None
    candidate_rate: float
    ci95: list[float]
    confirmed: bool
    examples: list[dict[str, str]]
    cases: list[str]
    """The ids of the counted cases that show it, on the side where it is commoner."""


def theme_blocks(themes: list[Theme]) -> list[Block]:
    if not themes:
        return []
    rows = []
    for theme in themes:
        low, high = theme.ci95
        rate, interval = percent(theme.candidate_rate), f"{percent(low)} to {percent(high)}"
        if theme.baseline_rate is not None:
            rate = f"{percent(theme.baseline_rate)} → {rate}"
            interval = f"{100 * low:+.0f} to {100 * high:+.0f} points"
        rows.append([theme.name, rate, interval, "yes" if theme.confirmed else "no", theme.description])
    table = Table(["Theme", "Share of answers", "95% interval", "Confirmed", "An answer that shows it"], rows)
    examples = [
        Quote(f"{theme.name}, in case {example['id']}", f"{example['input']}\n→ {example['answer']}")
        for theme in themes
        if theme.confirmed
        for example in theme.examples[:1]
    ]
    return [Heading("Themes"), table, *examples]


def themes_path(state: Path, result: Pair) -> Path:
    about = result.about
    return state / "themes" / f"{digest([about.fingerprint, about.code, result.candidate])}.json"


def saved_themes(result: Pair) -> list[Theme]:
    """What ``explain`` found in these very answers, if it has run."""
    if result.path is None:
        return []
    try:
        saved = json.loads(themes_path(result.path.parents[2], result).read_bytes())
        same = [
            tuple(saved["answers"][case]) == hashes
            for case, hashes in result.answer_hashes.items()
            if case in saved["answers"]
        ]
        return [Theme(**theme) for theme in saved["themes"]] if same and all(same) else []
    except (OSError, *DAMAGE):
        return []


def wants_cases(result: Pair) -> bool:
    tallies = [finding.tally for finding in result.findings.values()]
    broken = any(tally.too_many_missing or tally.nothing_passes for tally in tallies)
    return result.decision in ("INCONCLUSIVE", "INSUFFICIENT_EVIDENCE") and not (broken or _flips(result))


def _flips(result: Pair) -> bool:
    """Whether a judge that mostly flips is what leaves a dimension unsafe. More cases would not mend that."""
    unsafe = [f.tally for f in result.findings.values() if not f.safe and not f.by_labels]
    return any(tally.cases.n >= MIN_CASES and tally.flip_rate > MOSTLY_FLIPPING for tally in unsafe)


def next_step(result: Pair, *, command: bool = True) -> list[Block]:
    if result.decision == "BETTER" or not result.about.sources:
        return []
    advice, arguments = _step(result)
    if command and arguments:
        return [Text(f"Next: {advice}: {shlex.join(['promptlab', *arguments])}")]
    return [Text(f"Next: {advice}.")]


def _typed_path(result: Pair) -> str:
    """The experiment's file from the working folder. Outside it, the name alone: a report is passed on."""
    name = result.about.experiment
    for folder in result.path.resolve().parents if result.path else ():
        if folder.name == ".promptlab" and folder.parent.is_relative_to(Path.cwd()):
            return str(folder.parent.relative_to(Path.cwd()) / name)
    return name


def _step(result: Pair) -> tuple[str, list[str]]:
    from promptlab.suggest.diff import split_edits

    about, file = result.about, _typed_path(result)
    chosen = [file, "--candidate", result.candidate] if len(result.candidates) > 1 else [file]
    judge = about.judge or about.models.get(result.candidate) or {"name": "local"}
    writes = judge["name"].split("/")[0] != "local"
    old, new = (about.prompts.get(side) for side in (result.baseline, result.candidate))
    worse = [name for name, finding in result.findings.items() if finding.raw.verdict == "WORSE"]
    if any(finding.tally.too_many_missing for finding in result.findings.values()):
        return "run again, to fill in what is missing", []
    if _flips(result) and not worse:
        return "use a better judge, or label some cases yourself", []
    if wants_cases(result):
        return ("add more cases, or have some written", ["cases", file]) if writes else ("add more cases", [])
    if writes and new is not None and (result.decision == "TIED" or saved_themes(result)):
        return "search for a better prompt", ["improve", *chosen]
    if worse and old is not None and new is not None and len(split_edits(old, new)) > 1:
        return "find the edit that did the harm", ["blame", *chosen, "--dimension", worse[0]]
    if writes:
        return "see how the answers differ", ["explain", *chosen]
    return "read the answers, change the candidate, and run again", []
