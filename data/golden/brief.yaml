# The same gate, on a proposal to cut each answer down to its first sentence.
cases: golden.csv
candidate: {function: "app:answer_briefly"}
judge: {name: local}
baseline_run: baseline.jsonl
