"""Runs as JSON Lines: a header, and then one line for each row of each frame."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import orjson
import pandas as pd

from promptlab.errors import PromptlabError
from promptlab.files import StrPath, export
from promptlab.frames import Frame
from promptlab.inputs.cells import as_text
from promptlab.inputs.settings import Thresholds
from promptlab.inputs.text import read_text
from promptlab.results.about import About
from promptlab.results.comparison import Comparison
from promptlab.results.history import Attempt
from promptlab.results.regression import RegressionRun

VERSION = 1
COMPARISON, GATE = "promptlab-comparison", "promptlab-gate"

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_COMPARISON_FIELDS = ("candidate", "baseline", "candidates", "n_resamples", "seed")


def save_comparison(result: Comparison, path: StrPath, content: str) -> Path:
    """``content`` is a hash by which an identical rerun is recognised."""
    header = {name: getattr(result, name) for name in _COMPARISON_FIELDS}
    header |= {"about": asdict(result.about), "content": content, "result": result.to_dict()}
    frames = {name: getattr(result, name) for name in ("cases", "outputs", "judgments", "labels")}
    return _save(path, COMPARISON, header, frames)


def save_gate(run: RegressionRun, path: StrPath) -> Path:
    header = _gate_header(run) | {
        "result": run.figures(),
        "baseline": run.baseline and _gate_header(run.baseline),
    }
    return _save(
        path, GATE, header, {"scored": run.scored, "baseline": run.baseline.scored if run.baseline else None}
    )


def _gate_header(run: RegressionRun) -> dict[str, Any]:
    return {
        "about": asdict(run.about),
        "thresholds": run.thresholds.model_dump(),
        "judge_prompt_hash": run.judge_prompt_hash,
        "accepted": run.accepted,
    }


def _save(
    path: StrPath, kind: str, header: dict[str, Any], frames: Mapping[str, pd.DataFrame | None]
) -> Path:
    present = {name: frame for name, frame in frames.items() if frame is not None and len(frame)}

    def lines() -> Iterator[dict[str, Any]]:
        yield {
            "format": kind,
            "version": VERSION,
            **header,
            "rows": {name: len(frame) for name, frame in present.items()},
        }
        for name, frame in present.items():
            columns = frame.columns.tolist()
            for values in zip(*(frame[column].tolist() for column in columns), strict=True):
                yield {name: dict(zip(columns, values, strict=True))}

    return export(path, "".join(map(_line, lines())))


def _line(value: dict[str, Any]) -> str:
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATETIME
    try:
        return orjson.dumps(value, default=as_text, option=options).decode() + "\n"
    except orjson.JSONEncodeError:
        # orjson refuses integers beyond 64 bits and halves of surrogate pairs.
        return json.dumps(_without_nan(value), default=as_text, ensure_ascii=False) + "\n"


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and value != value else value


def read_attempt(path: Path, number: int) -> Attempt | None:
    """A run as its first line tells it, or None if it is damaged or from a newer release."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
        if header["version"] > VERSION or "decision" not in header["result"]:
            return None
        return Attempt(number, path, About(**header["about"]), header["result"], header.get("content", ""))
    except (OSError, *_DAMAGE):
        return None


def read_run(path: StrPath) -> Comparison | RegressionRun:
    path = Path(path)
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    number = 1
    try:
        header = json.loads(lines[0][1])
        if header["version"] > VERSION:
            raise PromptlabError(f"{path} was saved by a newer promptlab. Upgrade promptlab.")
        rows: dict[str, list[Any]] = {name: [] for name in header["rows"]}
        for number, line in lines[1:]:  # noqa: B007
            ((name, row),) = json.loads(line).items()
            rows[name].append(row)
        if {name: len(found) for name, found in rows.items()} != header["rows"]:
            raise PromptlabError(
                f"{path}: rows have been lost or added since it was saved. Restore it, or run again."
            )
        number = 0
        run: Comparison | RegressionRun
        if header["format"] == GATE:
            run = replace(_gate(header, rows), path=path)
        else:
            run = _comparison(header, rows).saved_at(path)
        # A missing field would otherwise show only when someone asks for the verdict.
        run.to_dict()
        return run
    except _DAMAGE:
        where = f"{path} line {number}" if number else path
        raise PromptlabError(
            f"{where}: not part of a run that promptlab saved. Name a file from .promptlab/runs or from "
            "`promptlab gate --save`; if it was edited or merged, restore it."
        ) from None


def _comparison(header: dict[str, Any], rows: dict[str, list[Any]]) -> Comparison:
    frames: dict[str, Any] = {
        name: Frame(found, dtype=object if name in ("cases", "labels") else None)
        for name, found in rows.items()
    }
    for name in frames.keys() & {"cases", "labels"}:
        frames[name].attrs = {
            "source": f"the saved {name}",
            "unit": "row",
            "roles": header["about"]["columns"],
        }
    frames["judgments"] = frames["judgments"].astype(dict.fromkeys(["score", "a_pass", "b_pass"], float))
    fields: dict[str, Any] = {name: header[name] for name in _COMPARISON_FIELDS} | {
        "candidates": tuple(header["candidates"])
    }
    return Comparison(**frames, **fields, about=About(**header["about"]))


def _gate(header: dict[str, Any], rows: dict[str, list[Any]]) -> RegressionRun:
    scored = Frame(rows["scored"]).astype({"similarity_score": float})
    if scored["id"].duplicated().any() or not scored["similarity_score"].dropna().between(0, 1).all():
        raise ValueError("scores")
    return RegressionRun(
        scored,
        Thresholds(**header["thresholds"]),
        About(**header["about"]),
        header["judge_prompt_hash"],
        _gate(header["baseline"], {"scored": rows["baseline"]}) if header.get("baseline") else None,
        header["accepted"],
    )
