# A model-written example: the tickets are invented, and their labels are model-labelled.
cases: cases.csv
baseline: {file: prompts/v1.md}
candidate: {file: prompts/v2.yaml}
intent: Show two worked examples, so that the reply is a label.
model: {name: local, max_tokens: 6}

# Code holds each answer against the `label` column, so no judge is called.
dimensions:
  - {id: team, rule: {label: "{{reference}}"}}
