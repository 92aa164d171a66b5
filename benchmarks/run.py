"""Time promptlab beside OpenJudge and pandas, against a scripted server on 127.0.0.1.

Each figure is a median, and each ratio is between measurements that took turns in this run.
It exits 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).absolute().parent
PEER, PEER_PYTHON = "py-openjudge==0.2.5", HERE / ".peer" / "bin" / "python"
PROMPTLAB = [sys.executable, "-m", "promptlab"]
DIMENSIONS = ["relevance", "tone", "accuracy", "clarity"]
GATE = {"baseline": None, "dimensions": None, "candidate": {"text": "Be helpful."}}
RAISED = 256

# What a notebook's kernel has done by the time that Run is pressed.
WARM = """
import sys, time
from promptlab import compare
from promptlab.models.senders import import_litellm
import_litellm()
started = time.perf_counter()
result = compare(sys.argv[1])
repr(result)
assert not result.summary["n_missing"].any()
print(time.perf_counter() - started)
"""


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    calls: float
    inner: float
    """The seconds after its imports, for a process that prints them."""


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    theirs: float
    against: str
    unit: str = "s"
    target: float | None = None

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ours / self.theirs > self.target

    def __str__(self) -> str:
        ours, theirs = (
            f"{x:,.{2 if self.unit == 's' else 0}f} {self.unit}" for x in (self.ours, self.theirs)
        )
        target = "" if self.target is None else f"{self.target:.2f}{' MISSED' * self.missed}"
        return (
            f"| {self.work} | {ours} | {self.against}: {theirs} | {self.ours / self.theirs:.2f} | {target} |"
        )


class Bench:
    def __init__(self, url: str, folder: Path, repeats: int) -> None:
        self.url, self.folder, self.repeats = url, folder, repeats

    def process(self, *line: object, calls: int | None = None) -> Measured:
        """Run a whole process, and check that it succeeded with the expected number of calls."""
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            started = time.perf_counter()
            child = subprocess.Popen(list(map(str, line)), stdout=output, stderr=errors, cwd=self.folder)
            _, status, usage = os.wait4(child.pid, 0)
            seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{self.url}/calls"
            ) as reply:
                made = json.load(reply)
            if child.returncode or calls not in (None, made):
                sys.exit(f"{line} exited {child.returncode} after {made} calls.\n{errors.read()[-2000:]}")
            megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
            printed = output.read().strip()
            return Measured(
                seconds, megabytes, made, float(printed) if re.fullmatch(r"[\d.]+", printed) else 0
            )

    def in_turn(self, *works: Callable[[], Measured]) -> list[Measured]:
        """Take turns, so that a change in the machine's load falls on all of them."""
        rounds = [[work() for work in works] for _ in range(self.repeats)]
        return [Measured(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]

    def experiment(self, cases: int, model: str, wins: float = 0.8, **keys: object) -> Path:
        """Two answers to each case, to be judged on four dimensions. The candidate's is mostly better."""
        folder, lots = Path(tempfile.mkdtemp(dir=self.folder)), random.Random(0)
        with (folder / "cases.jsonl").open("w") as file:
            for i in range(cases):
                question = f"Where is order {i}? " + "I have waited for a week now. " * 5
                answers = [
                    f"{kind} reply {i}. " + "Your parcel is on its way. " * 12 for kind in ("Poor", "Good")
                ]
                old, new = answers if lots.random() < wins else answers[::-1]
                case = {"id": f"c{i}", "input": question, "reference": f"Order {i} has shipped."}
                print(json.dumps(case | {"old": old, "new": new}), file=file)
        experiment = {
            "cases": "cases.jsonl",
            "baseline": {"column": "old"},
            "candidate": {"column": "new"},
            "model": {"name": model, "api_base": self.url},
            "dimensions": [
                {"id": d, "description": f"The {d} is good.", "grader": "pairwise"} for d in DIMENSIONS
            ],
        }
        (folder / "experiment.yaml").write_text(
            json.dumps({k: v for k, v in (experiment | keys).items() if v})
        )
        return folder / "experiment.yaml"

    def fresh(self, command: str, path: Path, *flags: str, calls: int | None = None) -> Measured:
        forget(path)
        return self.process(*PROMPTLAB, command, path, *flags, calls=calls)

    def peer(self, path: Path, *concurrency: int) -> Measured:
        install_peer()
        return self.process(PEER_PYTHON, HERE / "peer.py", path, *concurrency)


def forget(path: Path) -> Path:
    shutil.rmtree(path.with_name(".promptlab"), ignore_errors=True)
    return path


def install_peer() -> None:
    done = HERE / ".peer" / PEER
    if not done.exists():
        print(f"Installing {PEER} in {done.parent}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", done.parent], check=True)
        subprocess.run([PEER_PYTHON, "-m", "pip", "install", "-qq", PEER], check=True)
        done.touch()


def judging(bench: Bench, delay: float, targets: bool) -> Iterator[Row]:
    """100 cases, four dimensions and both orders: 800 calls."""
    own, routed = (bench.experiment(100, f"{prefix}/{delay}") for prefix in ("openai", "hosted_vllm"))
    direct, again, cold, cold_again, warm, peer, raised = bench.in_turn(
        lambda: bench.fresh("compare", own, calls=800),
        lambda: bench.process(*PROMPTLAB, "compare", own, calls=0),
        lambda: bench.fresh("compare", routed, calls=800),
        lambda: bench.process(*PROMPTLAB, "compare", routed, calls=0),
        lambda: bench.process(sys.executable, "-c", WARM, forget(routed), calls=800),
        lambda: bench.peer(own),
        lambda: bench.peer(own, RAISED),
    )
    at_once = f"OpenJudge, {RAISED} at once"
    rows = [
        ("self-hosted", direct.seconds, peer.seconds, "OpenJudge", 1 / 2),
        ("self-hosted", direct.seconds, raised.seconds, at_once, None),
        ("litellm, warm", warm.inner, peer.inner, "OpenJudge, warm", 2 / 3),
        ("litellm, warm", warm.inner, raised.inner, f"{at_once}, warm", None),
        ("litellm, cold", cold.seconds, peer.seconds, "OpenJudge", None),
        ("self-hosted, unchanged rerun", again.seconds, peer.seconds, "OpenJudge", 1 / 5),
        ("litellm, unchanged rerun", cold_again.seconds, peer.seconds, "OpenJudge", 1 / 5),
    ]
    for work, ours, theirs, against, target in rows:
        yield Row(f"{delay:g} s a reply, {work}", ours, theirs, against, target=target if targets else None)


def pairwise(bench: Bench) -> Iterator[Row]:
    path, lots = bench.folder / "comparisons.jsonl", random.Random(0)
    with path.open("w") as file:
        for case in range(12_500):
            for dimension in DIMENSIONS:
                score = lots.choices([1, 0.5, 0], [5, 2, 3])[0]
                for a, b, s in (("candidate", "baseline", score), ("baseline", "candidate", 1 - score)):
                    row = {"id": f"c{case}", "dimension": dimension, "model_a": a, "model_b": b, "score": s}
                    print(json.dumps(row), file=file)
    ours, theirs = bench.in_turn(
        lambda: bench.process(*PROMPTLAB, "pairwise", "--comparisons", path),
        lambda: bench.process(
            sys.executable, "-c", f"import pandas; pandas.read_json({str(path)!r}, lines=True)"
        ),
    )
    yield Row("`pairwise`, 100,000 rows", ours.seconds, theirs.seconds, "`pandas.read_json`", target=1.5)


def growth(bench: Bench, command: str, calls_per_case: int, **keys: object) -> Iterator[Row]:
    """The server replies at once, so that only promptlab's own work is timed."""

    def sized(cases: int) -> Callable[[], Measured]:
        path = bench.experiment(cases, "openai/0", **keys)
        return lambda: bench.fresh(command, path, calls=cases * calls_per_case)

    small, large = bench.in_turn(sized(1000), sized(10_000))
    work = f"`{command}`, 10,000 cases ({large.calls:,.0f} calls)"
    yield Row(work, large.seconds, small.seconds, "1,000 cases", target=12)
    yield Row(f"{work}, peak memory", large.megabytes, 1000, "limit", "MB", target=1)


def scale(bench: Bench) -> Iterator[Row]:
    yield from growth(bench, "compare", 8)
    yield from growth(bench, "gate", 2, **GATE)


def stop_early(bench: Bench) -> Iterator[Row]:
    """Counts do not vary, so each is taken once. The peer's does not depend on who wins."""
    theirs = bench.peer(bench.experiment(1000, "openai/0")).calls
    for wins in (0.8, 0.6, 0.5):
        path = bench.experiment(1000, "openai/0", wins)
        ours = bench.fresh("compare", path, "--stop-early", "--require", "no-worse").calls
        yield Row(
            f"`--stop-early`, 1,000 cases, candidate wins {wins:.0%}", ours, theirs, "OpenJudge", "calls"
        )


def warm_up(bench: Bench) -> None:
    """Leave bytecode for all that is timed. pip wrote the peer's, but some installers write none."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for prefix in ("openai", "hosted_vllm"):
        bench.fresh("compare", bench.experiment(20, f"{prefix}/0", wins=1))
    bench.fresh("gate", bench.experiment(20, "openai/0", **GATE))
    bench.process(*PROMPTLAB, "pairwise", "--self-test")


PARTS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "slow": lambda bench: judging(bench, 1, targets=True),
    "fast": lambda bench: judging(bench, 0.2, targets=False),
    "pairwise": pairwise,
    "scale": scale,
    "stop-early": stop_early,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    options = parser.parse_args()
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.2f}\n")
    print("| Work | promptlab | Against | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    line, missed = [sys.executable, HERE / "server.py"], False
    with (
        subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        assert server.stdout
        bench = Bench(server.stdout.readline().strip(), Path(folder), options.repeats)
        warm_up(bench)
        for part in options.only:
            for row in PARTS[part](bench):
                print(row, flush=True)
                missed |= row.missed
    print(f"\nLoad at the end: {os.getloadavg()[0]:.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
