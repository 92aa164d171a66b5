"""The one stored form of a run, as JSON Lines: a header, and then one line for each row of each frame."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import orjson
import pandas as pd

from promptlab.cases.cells import Frame, Provenance, as_text
from promptlab.cases.text import read_text
from promptlab.errors import PromptlabError
from promptlab.files import StrPath, write_atomically
from promptlab.redaction import conceal, redact_data
from promptlab.run.record import Run, RunInfo, scores_from

VERSION = 2
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

_Rows = dict[str, list[dict[str, Any]]]


@dataclass(frozen=True)
class Saved:
    """A run, the kind of result that it is read as, and what that result was and needs besides."""

    kind: str
    run: Run
    result: dict[str, Any]
    settings: dict[str, Any]
    labels: Frame | None = None
    baseline: Saved | None = None
    content: str = field(default="")
    """A hash by which an identical rerun is recognised."""


def write(saved: Saved, path: StrPath) -> Path:
    frames = {name: frame for name, frame in _frames(saved).items() if frame is not None and len(frame)}
    counts = {name: len(frame) for name, frame in frames.items()}
    header = {"format": f"promptlab-{saved.kind}", "version": VERSION, **_header(saved), "rows": counts}
    # One buffer, since each of orjson's results holds kilobytes, however short it is.
    lines = bytearray(_line(header) + b"\n")
    for name, frame in frames.items():
        columns = redact_data({column: frame[column].tolist() for column in frame.columns})
        for row in zip(*columns.values(), strict=True):
            lines += _line({name: dict(zip(columns, row, strict=True))}) + b"\n"
    return write_atomically(path, bytes(lines))


def _frames(saved: Saved, prefix: str = "") -> dict[str, pd.DataFrame | None]:
    run = saved.run
    own = {"cases": run.cases, "outputs": run.outputs, "scores": run.scores, "labels": saved.labels}
    earlier = _frames(saved.baseline, "baseline_") if saved.baseline else {}
    return {prefix + name: frame for name, frame in own.items()} | earlier


def _header(saved: Saved) -> dict[str, Any]:
    about = saved.run.about
    header = redact_data({"about": asdict(about), "result": saved.result, "settings": saved.settings})
    # Going back to an attempt must give its prompt as it was, so here a secret is hidden reversibly.
    header["about"]["prompts"] = {name: text and conceal(text) for name, text in about.prompts.items()}
    return {**header, "content": saved.content, "baseline": saved.baseline and _header(saved.baseline)}


def _line(value: dict[str, Any]) -> bytes:
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATETIME
    try:
        return orjson.dumps(value, default=as_text, option=options)
    except orjson.JSONEncodeError:
        # orjson refuses integers beyond 64 bits and halves of surrogate pairs.
        return json.dumps(_without_nan(value), default=as_text, ensure_ascii=False).encode(errors="replace")


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and value != value else value


@contextmanager
def explaining_damage(where: object) -> Iterator[None]:
    try:
        yield
    except DAMAGE:
        raise _damaged(where) from None


def _damaged(where: object) -> PromptlabError:
    return PromptlabError(
        f"{where}: not part of a run that promptlab saved. Name a file from .promptlab/runs or from "
        "`promptlab gate --save`; if it was edited or merged, restore it."
    )


def _lines(path: Path) -> Sequence[str | bytes]:
    """The limit on a file's size is not for what we wrote ourselves."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.peek().startswith(b'{"format":"promptlab-'):
                    return file.readlines()
    return read_text(path).split("\n")


def read(path: Path) -> Saved:
    lines = [(number, line) for number, line in enumerate(_lines(path), 1) if line.strip()]
    with explaining_damage(f"{path} line 1"):
        header = json.loads(lines[0][1])
        if header["version"] > VERSION:
            raise PromptlabError(f"{path} was saved by a newer promptlab. Upgrade promptlab.")
        rows: _Rows = {name: [] for name in header["rows"]}
    for number, line in lines[1:]:
        try:
            ((name, row),) = json.loads(line).items()
            rows[name].append(row)
        except DAMAGE:
            raise _damaged(f"{path} line {number}") from None
    if {name: len(found) for name, found in rows.items()} != header["rows"]:
        raise PromptlabError(
            f"{path}: rows have been lost or added since it was saved. Restore it, or run again."
        )
    with explaining_damage(path):
        kind = header["format"].removeprefix("promptlab-")
        if header["version"] == 1:
            header, rows = _gate_from_1(header, rows) if kind == "gate" else _comparison_from_1(header, rows)
        return _saved(kind, header, rows)


def _saved(kind: str, header: Mapping[str, Any], rows: _Rows, prefix: str = "") -> Saved:
    about = RunInfo.read(header["about"])

    def as_read(name: str) -> Frame | None:
        if prefix + name not in rows:
            return None
        frame = Frame(rows[prefix + name], dtype=object)
        frame.provenance = Provenance(f"the saved {name}", roles=about.columns)
        return frame

    scores = Frame(rows[f"{prefix}scores"]).astype({"value": float})
    if not scores["value"].dropna().between(0, 1).all():
        raise ValueError("a score is out of range")
    run = Run(as_read("cases"), Frame(rows[f"{prefix}outputs"]), scores, about)
    baseline = _saved(kind, header["baseline"], rows, "baseline_") if header.get("baseline") else None
    return Saved(kind, run, header["result"], header["settings"], as_read("labels"), baseline)


def _comparison_from_1(header: dict[str, Any], rows: _Rows) -> tuple[dict[str, Any], _Rows]:
    """Version 1 held a row for each order of each pair, in place of scores."""
    settings = {
        name: header.pop(name) for name in ("candidate", "baseline", "candidates", "n_resamples", "seed")
    }
    about = header["about"]
    sources = about["sources"].values()
    about["answer_columns"] = [s.removeprefix("column ") for s in sources if s.startswith("column ")]
    about["unconfirmed"] = any(note.startswith("Unconfirmed") for note in about["notes"])
    judgments = pd.DataFrame(rows.pop("judgments")).astype(
        dict.fromkeys(["score", "a_pass", "b_pass"], float)
    )
    scores: Any = scores_from(judgments, settings["baseline"]).to_dict("records")
    return header | {"settings": settings}, rows | {"scores": scores}


def _gate_from_1(header: dict[str, Any], rows: _Rows, prefix: str = "") -> tuple[dict[str, Any], _Rows]:
    """Version 1 held one row for each question, with its answer and its score."""
    from promptlab.graders.judge import SIMILARITY

    frames: _Rows = {f"{prefix}cases": [], f"{prefix}outputs": [], f"{prefix}scores": []}
    for row in rows["baseline" if prefix else "scored"]:
        which = {"id": row.pop("id"), "variant": "candidate", "repeat": 0, "error": row.pop("error")}
        case = {"id": which["id"], "input": row.pop("question"), "references": row.pop("references")}
        score = {
            "value": row.pop("similarity_score"),
            "reason": row.pop("justification"),
            "unit": which["id"],
        }
        score |= {key: row.pop(key) for key in ("judge", "dropped", "failed")}
        score |= {"dimension": SIMILARITY.id, "metadata": {"drift_reason": row.pop("drift_reason")}}
        output = {"text": row.pop("answer"), **row}
        for name, record in zip(frames, (case, which | output, which | score), strict=True):
            frames[name].append(record)
    local = (header["about"]["judge"] or {}).get("name") == "local"
    settings = {
        "thresholds": header["thresholds"],
        "judge_prompt_hash": "" if local else header["judge_prompt_hash"],
        "acceptances": [header["accepted"]] if header["accepted"] else [],
    }
    baseline = None
    if header.get("baseline"):
        baseline, earlier = _gate_from_1(header["baseline"], rows, "baseline_")
        frames |= earlier
    return {"result": {}, **header, "settings": settings, "baseline": baseline}, frames
