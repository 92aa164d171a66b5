# Written against a scripted server. Later releases must open these files as they are.
version: 1
cases: cases.csv
baseline: {text: Add.}
model: {name: openai/writer, api_base: "http://127.0.0.1:35313/v1"}
judge: {name: openai/judge, api_base: "http://127.0.0.1:35313/v1"}
dimensions:
  - {id: concise, description: Says no more than is needed., grader: pairwise}
  - {id: short, rule: {max_words: 1}, min_pass_rate: 0.9}
candidate: {text: Add. Be brief.}
baseline_run: baseline.jsonl
