# A model-written example: the library and its rules are invented.
cases: golden.csv
candidate: {function: "app:answer"}
judge: {name: local}
baseline_run: baseline.jsonl
thresholds: {acceptable_variance: 0.8, min_mean: 0.85, max_ks: 0.15, max_std_increase: 0.10}
