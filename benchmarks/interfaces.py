"""Time each feature through the command line, Python and the notebook's widgets, on few and on many cases.

The server on 127.0.0.1 replies at once, so the figures are promptlab's own cost. Each interface has its own
process and folder, and goes through the features in one order. A command's time includes its start.
It exits 1 if an action in a widget, on 5,000 cases, takes over a second.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

from world import START, World

import promptlab as pl
from promptlab.widgets import Explorer, GateReview, Labeller

FILE, GATE, ALONE, ROWS = "experiment.yaml", "gate.yaml", "alone.yaml", "rows.jsonl"
WIDGET_CASES, LONGEST_ACTION = 5000, 1.0


def write_project(url, n):
    """The candidate has two edits, and one of them makes the answers ramble."""
    experiment = World().experiment(n)
    with Path("cases.jsonl").open("w") as file:
        for i, case in enumerate(experiment["cases"]):
            more = {"reference": f"Order {i} has shipped.", "topic": f"topic {i % 8}"}
            print(json.dumps(case | more), file=file)
    candidate = {"text": f"Never scolds.\n\n{START}\n\nSay more."}
    alone = experiment | {"cases": "cases.jsonl", "candidate": candidate}
    alone["model"] = {"name": "openai/world", "api_base": url}
    Path(ALONE).write_text(json.dumps(alone))
    Path(FILE).write_text(json.dumps(alone | {"baseline": {"text": START}}))
    judge = {"name": "openai/0", "api_base": url}
    Path(GATE).write_text(json.dumps(alone | {"judge": judge, "dimensions": alone["dimensions"][-1:]}))


def command_line():
    def command(*arguments):
        done = subprocess.run([sys.executable, "-m", "promptlab", *arguments], capture_output=True, text=True)
        if done.returncode == 1:
            raise pl.PromptlabError(done.stderr.splitlines()[-1])

    yield "plan", lambda: command("compare", FILE, "--dry-run")
    yield "compare", lambda: command("compare", FILE)
    yield "compare again", lambda: command("compare", FILE)
    yield "report", lambda: command("compare", FILE, "--html", "report.html")
    pl.load_run(FILE).to_comparisons(ROWS)
    yield "pairwise", lambda: command("pairwise", "--comparisons", ROWS)
    yield "blame", lambda: command("blame", FILE, "--dimension", "focus")
    yield "explain", lambda: command("explain", FILE)
    yield "cases", lambda: command("cases", FILE)
    yield "improve", lambda: command("improve", FILE)
    yield "score", lambda: command("score", ALONE)
    yield "gate", lambda: command("gate", GATE)


def python():
    yield "plan", lambda: repr(pl.plan(FILE))
    yield "compare", lambda: repr(pl.compare(FILE, progress=False))
    yield "compare again", lambda: repr(pl.compare(FILE, progress=False))
    yield "report", lambda: pl.load_run(FILE).to_html("report.html")
    pl.load_run(FILE).to_comparisons(ROWS)
    yield "pairwise", lambda: repr(pl.analyze(ROWS))
    yield "blame", lambda: repr(pl.blame(FILE, "focus", progress=False))
    yield "explain", lambda: repr(pl.explain(FILE, progress=False))
    yield "cases", lambda: repr(pl.generate_cases(FILE, progress=False))
    yield "improve", lambda: repr(pl.improve(FILE, progress=False))
    yield "score", lambda: repr(pl.score(ALONE, progress=False))
    yield "gate", lambda: repr(pl.gate(GATE, progress=False))


def press_run(panel):
    """Take the panel's first offer, if it makes any, and wait for the work."""
    if hasattr(panel, "offer"):
        if not panel.offer.children:
            raise pl.PromptlabError("It is not offered after this verdict.")
        panel.offer.children[0].click()
        settle(panel)
    panel.job.buttons[0].click()
    panel.job.thread.join()
    if panel.message.value:
        raise pl.PromptlabError(panel.message.value.rpartition('">')[2].partition("<")[0])


def settle(*panels):
    """Wait for plans that are still being worked out, so that they do not count against the next feature."""
    for planner in filter(None, (panel.job.planner for panel in panels)):
        planner.join()


def notebook():
    bench = pl.Workbench(FILE, stop_early=False)
    yield "plan", lambda: bench.run
    run, table, failures = bench.run, bench.table, bench.failures
    explain, improve = bench.explain, bench.improve
    for feature, work in [
        ("compare", lambda: press_run(run)),
        ("compare again", lambda: press_run(run)),
        ("report", failures.exports.buttons["html"].click),
        ("blame", lambda: press_run(table.blame)),
        ("explain", lambda: press_run(explain)),
        ("improve", lambda: press_run(improve)),
    ]:
        settle(run)
        yield feature, work
    pl.load_run(FILE, 1).to_comparisons(ROWS)
    settle(run)
    yield "pairwise", lambda: Explorer(pl.analyze(ROWS))
    # The panel offers itself only where more cases would tell, so its work is started directly.
    yield "cases", lambda: pl.generate_cases(FILE, progress=False)._repr_html_()
    settle(run)
    alone = pl.Workbench(ALONE)
    scoring, _ = alone.run, alone.table
    settle(scoring)
    yield "score", lambda: press_run(scoring)
    review = GateReview(GATE)
    settle(scoring, review)
    yield "gate", lambda: press_run(review)


def actions():
    """What a user does between runs, with every panel of the workbench open."""
    pl.compare(FILE, progress=False)
    pl.gate(GATE, progress=False)
    bench = pl.Workbench(FILE)
    prompts, dimensions, _, run = bench.prompts, bench.dimensions, bench.graders, bench.run
    table, failures, labeller, review = bench.table, bench.failures, Labeller(FILE), GateReview(GATE)

    def change(field, value):
        return lambda: setattr(field.widget, "value", value)

    for action, work in {
        "filter by dimension": change(failures.dimension, "focus"),
        "filter by outcome": change(failures.outcome, "all"),
        "choose a column": change(failures.column, "topic"),
        "filter by its value": change(failures.value, "topic 3"),
        "search": change(failures.search, "question 49"),
        "next case": failures.pager.controls.children[1].click,
        "slice": change(table.column, "topic"),
        "export the report": failures.exports.buttons["html"].click,
        "export a CSV": failures.exports.buttons["csv"].click,
        "label a failure": failures.pager.choices["tie"].click,
        "label blind": labeller.choices["left"].click,
        "ask for blame's plan": lambda: table.blame.offer.children[0].click(),
        "set a budget": change(run.budget["max_calls"], "90000"),
        "untick a dimension": change(dimensions.rows["tone"].ticked, False),
        "move a gate's slider": change(review.sliders["min_mean"], 0.5),
        "decide a pair of the gate": review.pager.choices["acceptable"].click,
        "type in a prompt": change(prompts.candidate, f"{START} Be brief."),
    }.items():
        settle(run, review, table.blame)
        yield action, work


def timed(interface, url, n):
    """Each feature's seconds, or why it was refused."""
    found = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        write_project(url, n)
        # A kernel has drawn a plot by the time that there is a result to draw.
        import promptlab.report.plots  # noqa: F401

        for feature, work in interface():
            started = time.perf_counter()
            try:
                work()
                found[feature] = time.perf_counter() - started
            except pl.PromptlabError as error:
                print(f"{feature}, {interface.__name__}, {n} cases: {error}", file=sys.stderr)
    return found


def apart(interface, url, n):
    with ProcessPoolExecutor(1) as process:
        return process.submit(timed, interface, url, n).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="*", default=[30, 10_000], help="the sizes to time")
    sizes = parser.parse_args().cases
    line = [sys.executable, Path(__file__).with_name("server.py")]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        url = server.stdout.readline().strip()
        # The server loads the simulated task at its first call.
        apart(python, url, 30)
        for n in sizes:
            columns = [apart(interface, url, n) for interface in (command_line, python, notebook)]
            print(f"\n| {n:,} cases | Command | Python | Notebook |\n| --- | --- | --- | --- |")
            for feature in dict.fromkeys(feature for column in columns for feature in column):
                cells = [f"{column[feature]:.2f} s" if feature in column else "–" for column in columns]
                print(f"| {feature} | {' | '.join(cells)} |", flush=True)
        seconds = apart(actions, url, WIDGET_CASES)
    print(f"\n| In a widget, on {WIDGET_CASES:,} cases | Time |\n| --- | --- |")
    for action, taken in seconds.items():
        print(f"| {action} | {taken:.2f} s{' MISSED' if taken > LONGEST_ACTION else ''} |")
    return int(max(seconds.values()) > LONGEST_ACTION)


if __name__ == "__main__":
    sys.exit(main())
