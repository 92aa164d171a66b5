"""An experiment's judging, done by OpenJudge. It runs in the peer's environment.

Usage: peer.py EXPERIMENT [CONCURRENCY]. It prints the seconds that the job took once everything was imported.
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

TEMPLATE = """Compare two answers on one criterion. Score 1 if answer A is better, and 0 if answer B is.
<input>{question}</input>
<answer_A>{first}</answer_A>
<answer_B>{second}</answer_B>
Criterion: """


def stay_on_loopback(event: str, arguments: tuple) -> None:
    """End the process before it looks up or reaches any other host."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"The peer tried to reach {host!r}, so it was stopped.", file=sys.stderr, flush=True)
        os._exit(70)


def main(path: Path, concurrency: int | None) -> None:
    from openjudge.graders.llm_grader import LLMGrader
    from openjudge.models import OpenAIChatModel
    from openjudge.runner.grading_runner import GradingRunner

    started = time.perf_counter()
    experiment = json.loads(path.read_text())
    cases = [json.loads(line) for line in path.with_name(experiment["cases"]).read_text().splitlines()]
    judge = experiment["model"]
    model = OpenAIChatModel(judge["name"].partition("/")[2], api_key="none", base_url=judge["api_base"])
    graders = {
        dimension["id"]: LLMGrader(model, dimension["id"], template=TEMPLATE + dimension["description"])
        for dimension in experiment["dimensions"]
    }
    rows = [
        {"question": case["input"], "first": case[first], "second": case[second]}
        for case in cases
        for first, second in (("old", "new"), ("new", "old"))
    ]
    runner = GradingRunner(graders, **({"max_concurrency": concurrency} if concurrency else {}))
    results = asyncio.run(runner.arun(rows))
    expected = [float(row["first"].startswith("Good")) for row in rows]
    if any([getattr(found, "score", None) for found in scores] != expected for scores in results.values()):
        sys.exit("The peer lost or misread some verdicts, so its time would not be comparable.")
    print(time.perf_counter() - started)


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None)
