# The same model-written example, with the edit mended: it drops only the sign-off.
cases: cases.csv
baseline: {file: prompts/v1.md}
candidate: {file: prompts/v3.md}
intent: Shorter answers that stay correct and kind, in the support chat.
model: {name: local, max_tokens: 96}
dimensions:
  - {id: conciseness, description: At most 20 words., grader: rule, rule: {max_words: 20}}
  - {id: completeness, description: Covers every fact that a full answer needs., grader: reference}
  - {id: faithfulness, description: Every claim is supported by the context., grader: judge}
