"""How long 100,000 log lines take to load with `sample: 200`, beside only parsing their JSON."""

import json
import tempfile
import time
import timeit
from pathlib import Path

import promptlab as pl
from promptlab.run.setup import Setup


def line(number):
    messages = [
        {"role": "system", "content": "You answer the customers of an outdoor shop."},
        {"role": "user", "content": f"Where is order {number}? I paid for it on Monday. " * 3},
    ]
    answer = {"role": "assistant", "content": "It left our warehouse today, and should arrive soon. " * 4}
    response = {"choices": [{"message": answer}], "usage": {"total_tokens": 120}}
    return json.dumps({"request": {"model": "m", "messages": messages}, "response": response})


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.jsonl"
        path.write_text("".join(line(number) + "\n" for number in range(100_000)))
        sides = {"baseline": {"text": "Help."}, "candidate": {"text": "Help briefly."}}
        experiment = pl.Experiment(cases=path, sample=200, case_system="drop", **sides)

        def parse():
            with path.open() as file:
                return [json.loads(text) for text in file]

        def load():
            assert len(Setup(experiment).cases) == 200

        parsing, loading = (
            min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3)) for work in (parse, load)
        )
    print(f"json.loads {parsing:.2f} s, loading {loading:.2f} s, ratio {loading / parsing:.2f}")


if __name__ == "__main__":
    main()
