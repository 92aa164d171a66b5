# Written by promptlab 0.1.0 against a scripted server. Later releases must open these files as they are.
version: 1
cases: cases.csv
baseline: {text: Add.}
candidate: {text: Add. Be brief.}
intent: Shorter answers.
model: {name: openai/writer, api_base: "http://127.0.0.1:44759/v1", temperature: 0}
judge: {name: openai/judge, api_base: "http://127.0.0.1:44759/v1"}
dimensions:
  - {id: concise, description: Says no more than is needed., grader: pairwise, margin: 0.1}
  - {id: short, grader: rule, rule: {max_words: 1}, required: true}
max_calls: 100
labels: labels.jsonl
thresholds: {min_mean: 0.85}
baseline_run: baseline.jsonl
