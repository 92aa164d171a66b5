"""The base of every view of a run, and the facts that let a reader repeat it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from promptlab.cases.cells import Frame, as_text
from promptlab.models.budget import Spend
from promptlab.report.page import Block, Text
from promptlab.report.result import Presentable
from promptlab.run.record import Run, RunInfo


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
