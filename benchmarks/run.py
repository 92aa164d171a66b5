"""Time promptlab beside OpenJudge, pandas and an earlier checkout, against a scripted server on 127.0.0.1.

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
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).absolute().parent
PEER, PEER_PYTHON = "py-openjudge==0.2.5", HERE / ".peer" / "bin" / "python"
PROMPTLAB = [sys.executable, "-m", "promptlab"]
DIMENSIONS = ["relevance", "tone", "accuracy", "clarity"]
GATE = {"baseline": None, "dimensions": None, "candidate": {"text": "Be helpful."}}
RAISED = 256
SLOWER = 1.1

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
ON_DASK = """
import sys, time
from distributed import Client, LocalCluster
from promptlab import compare
loopback = {"host": "127.0.0.1", "dashboard_address": None}
loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
    dask = client if sys.argv[3] == "dask" else None
    compare(sys.argv[1], dask=dask)
    started = time.perf_counter()
    compare(sys.argv[2], dask=dask)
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
        target = "" if self.target is None else f"{self.target:.2f}"
        if self.missed:
            target += " MISSED"
        return (
            f"| {self.work} | {ours} | {self.against}: {theirs} | {self.ours / self.theirs:.2f} | {target} |"
        )


class Bench:
    def __init__(self, url: str, folder: Path, repeats: int, earlier: Path | None) -> None:
        self.url, self.folder, self.repeats, self.earlier = url, folder, repeats, earlier
        self.checkout = HERE.parent

    def process(self, *line: object, calls: int | None = None) -> Measured:
        """Run a whole process, and check that it succeeded with the expected number of calls."""
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            started = time.perf_counter()
            child = subprocess.Popen(
                list(map(str, line)),
                stdout=output,
                stderr=errors,
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(self.checkout)},
            )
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

    def experiment(self, cases: int, model: str, wins: float = 0.8, first: int = 0, **keys: object) -> Path:
        """Two answers to each case, to be judged on four dimensions. The candidate's is mostly better."""
        folder, lots = Path(tempfile.mkdtemp(dir=self.folder)), random.Random(0)
        with (folder / "cases.jsonl").open("w") as file:
            for i in range(first, first + cases):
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

    def later(self, earlier: Path, path: Path, calls: int) -> Measured:
        """New cases, with all that a run on other cases left behind."""
        shutil.copytree(earlier.with_name(".promptlab"), forget(path).with_name(".promptlab"))
        return self.process(*PROMPTLAB, "compare", path, calls=calls)

    def before(self, work: Callable[[], Measured]) -> Measured:
        """The same work, by the earlier checkout."""
        self.checkout = self.earlier
        try:
            return work()
        finally:
            self.checkout = HERE.parent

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


def judging(bench: Bench, delay: float) -> Iterator[Row]:
    """100 cases, four dimensions and both orders: 800 calls."""
    own, routed = (bench.experiment(100, f"{prefix}/{delay}") for prefix in ("openai", "hosted_vllm"))
    others = bench.experiment(100, f"openai/{delay}", first=100)
    direct, later, again, cold, warm, raised, *usual = bench.in_turn(
        lambda: bench.fresh("compare", own, calls=800),
        lambda: bench.later(own, others, calls=800),
        lambda: bench.process(*PROMPTLAB, "compare", own, calls=0),
        lambda: bench.fresh("compare", routed, calls=800),
        lambda: bench.process(sys.executable, "-c", WARM, forget(routed), calls=800),
        lambda: bench.peer(own, RAISED),
        *([] if delay >= 1 else [lambda: bench.peer(own)]),
    )
    # With slow replies its 25 rounds of latency hardly vary, so one run will do.
    peer = usual[0] if usual else bench.peer(own)
    for work, ours, clock, usual_target, raised_target in [
        ("self-hosted, first contact", direct, "seconds", 1 / 2, 0.8),
        ("self-hosted, new cases", later, "seconds", 1 / 2, 0.5),
        ("litellm, warm", warm, "inner", 2 / 3, 1),
        ("litellm, cold", cold, "seconds", 1, None),
        ("unchanged rerun", again, "seconds", 1 / 5, None),
    ]:
        targets = (usual_target, raised_target) if delay >= 1 else (1, None)
        names = ("OpenJudge", f"OpenJudge, {RAISED} at once")
        for theirs, against, target in zip((peer, raised), names, targets, strict=True):
            times = getattr(ours, clock), getattr(theirs, clock)
            yield Row(f"{delay:g} s a reply, {work}", *times, against, target=target)


def small_servers(bench: Bench) -> Iterator[Row]:
    """Nothing may be missing or sent twice, though the first server's queue is longer than the timeout."""
    for work, name, cases in [("one slot, 5 s a reply", "5-one", 1), ("8 at once, 0.2 s", "0.2-eight", 20)]:
        path = bench.experiment(
            cases, "openai/0", 1, judge={"name": f"openai/{name}", "api_base": bench.url, "timeout": 30}
        )
        check = "import sys, promptlab; assert not promptlab.compare(sys.argv[1]).summary.n_missing.any()"
        served = bench.process(sys.executable, "-c", check, path).calls
        yield Row(work, served, cases * 8, "needed", "calls", target=1)


def dask(bench: Bench) -> Iterator[Row]:
    """Calls a second on a server that replies at once, after a run that has loaded everything."""
    for prefix, route in (("openai", "self-hosted"), ("hosted_vllm", "litellm")):
        paths = [bench.experiment(cases, f"{prefix}/0") for cases in (2, 100)]

        def on(where: str, paths: list[Path] = paths) -> Callable[[], Measured]:
            return lambda: bench.process(sys.executable, "-c", ON_DASK, *map(forget, paths), where, calls=816)

        workers, alone = bench.in_turn(on("dask"), on("here"))
        yield Row(
            f"Two Dask workers, {route}", 800 / workers.inner, 800 / alone.inner, "one process", "calls/s"
        )


def earlier(bench: Bench) -> Iterator[Row]:
    """Each kind of work, by this checkout and by the one that --earlier names."""
    own, routed, slow = (bench.experiment(100, name) for name in ("openai/0", "hosted_vllm/0", "openai/0.2"))
    gate, rows = bench.experiment(300, "openai/0", **GATE), comparisons(bench)

    def rerun() -> Measured:
        path = own.parent.with_name(f"{own.parent.name}-{bench.checkout == bench.earlier}") / own.name
        if not path.exists():
            shutil.copytree(forget(own).parent, path.parent)
            bench.process(*PROMPTLAB, "compare", path, calls=800)
        return bench.process(*PROMPTLAB, "compare", path, calls=0)

    works = {
        "`--help`": lambda: bench.process(*PROMPTLAB, "--help"),
        "`compare`, self-hosted": lambda: bench.fresh("compare", own, calls=800),
        "`compare`, 0.2 s a reply": lambda: bench.fresh("compare", slow, calls=800),
        "`compare`, litellm": lambda: bench.fresh("compare", routed, calls=800),
        "`compare`, unchanged rerun": rerun,
        "`compare --dry-run`": lambda: bench.fresh("compare", own, "--dry-run", calls=0),
        "`gate`": lambda: bench.fresh("gate", gate, calls=600),
        "`pairwise`": lambda: bench.process(*PROMPTLAB, "pairwise", "--comparisons", rows),
    }
    bench.before(lambda: warm_up(bench))
    for name, work in works.items():
        now, then = bench.in_turn(work, partial(bench.before, work))
        yield Row(name, now.seconds, then.seconds, bench.earlier.name, target=SLOWER)


def comparisons(bench: Bench) -> Path:
    path, lots = bench.folder / "comparisons.jsonl", random.Random(0)
    with path.open("w") as file:
        for case in range(12_500):
            for dimension in DIMENSIONS:
                score = lots.choices([1, 0.5, 0], [5, 2, 3])[0]
                for a, b, s in (("candidate", "baseline", score), ("baseline", "candidate", 1 - score)):
                    row = {"id": f"c{case}", "dimension": dimension, "model_a": a, "model_b": b, "score": s}
                    print(json.dumps(row), file=file)
    return path


def pairwise(bench: Bench) -> Iterator[Row]:
    path = comparisons(bench)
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
    "slow": lambda bench: judging(bench, 1),
    "fast": lambda bench: judging(bench, 0.2),
    "small-servers": small_servers,
    "dask": dask,
    "pairwise": pairwise,
    "scale": scale,
    "stop-early": stop_early,
    "earlier": earlier,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the parts to run")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    parser.add_argument(
        "--earlier", type=lambda text: Path(text).resolve(), help="a checkout to compare with"
    )
    options = parser.parse_args()
    parts = options.only or [part for part in PARTS if options.earlier or part != "earlier"]
    if "earlier" in parts and not (options.earlier and (options.earlier / "promptlab").is_dir()):
        parser.error("--earlier must name a checkout of promptlab, such as one made by `git worktree add`")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.2f}\n")
    print("| Work | promptlab | Against | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    line, missed = [sys.executable, HERE / "server.py"], False
    with (
        subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        assert server.stdout
        bench = Bench(server.stdout.readline().strip(), Path(folder), options.repeats, options.earlier)
        warm_up(bench)
        for part in parts:
            for row in PARTS[part](bench):
                print(row, flush=True)
                missed |= row.missed
    print(f"\nLoad at the end: {os.getloadavg()[0]:.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
