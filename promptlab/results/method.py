"""The facts that let a reader repeat a run: models, versions, hashes and cost."""

import pandas as pd

from promptlab.inputs.cells import as_text
from promptlab.report.page import Block, Text
from promptlab.results.about import About
from promptlab.spend import Spend


def run_facts(about: About, outputs: pd.DataFrame | None, judged: pd.DataFrame) -> list[tuple[str, str]]:
    facts = [("Run", f"{about.when}, with promptlab {about.release}")]
    facts += [
        (name, source + (f", hash {h}" if (h := about.prompt_hashes.get(name)) else ""))
        for name, source in about.sources.items()
    ]
    if about.columns:
        facts.append(("Columns", ", ".join(f"{role}: {column}" for role, column in about.columns.items())))
    for label, settings, frame, column in (
        ("Model", about.model, outputs, "model"),
        ("Judge", about.judge, judged, "judge"),
    ):
        if settings and frame is not None:
            own = {key: value for key, value in settings.items() if key != "name"}
            parts = [
                settings["name"],
                as_text(own or None),
                _listed(frame, column, "replied as"),
                _listed(frame, "dropped", "refused our default"),
            ]
            facts.append((label, "; ".join(filter(None, parts))))
    if about.spend:
        spend = Spend(**about.spend)
        facts.append(("Spent", f"{spend}; {spend.input_tokens:,} tokens in and {spend.output_tokens:,} out"))
    return facts


def usage_facts(outputs: pd.DataFrame) -> list[tuple[str, str]]:
    """What one answer takes on each side. A cached answer counts as it did when it was made."""
    facts = []
    for variant, rows in outputs.groupby("variant", sort=False):
        means = (
            rows.reindex(columns=["input_tokens", "output_tokens", "latency", "cost"]).astype(float).mean()
        )
        forms = ("{:,.0f} tokens in", "{:,.0f} tokens out", "{:.2f} s", "${:.5f}")
        if parts := [form.format(mean) for form, mean in zip(forms, means, strict=True) if mean > 0]:
            facts.append((f"Mean answer, {variant}", ", ".join(parts)))
    return facts


def spent(about: About) -> list[Block]:
    return [Text(f"This run: {Spend(**about.spend)}.", "quiet")] if about.spend else []


def outage(rows: pd.DataFrame) -> str:
    return f"Failures left over 10% of the cases missing. The commonest error: {commonest_error(rows)}"


def commonest_error(rows: pd.DataFrame) -> str:
    errors = rows["error"].dropna()
    return str(errors.mode().iloc[0]) if len(errors) else ""


def _listed(frame: pd.DataFrame, column: str, lead: str) -> str:
    values = sorted(filter(None, frame[column].dropna().unique())) if column in frame else []
    return f"{lead} {', '.join(values)}" if values else ""
