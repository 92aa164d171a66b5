# The same model-written example, with a draft to iterate on.
cases: cases.csv
baseline: {file: prompts/start.md}
candidate: {file: prompts/draft.md}
intent: Shorter answers that stay correct and kind, in the support chat.
model: {name: local, max_tokens: 96}
held_back: true
dimensions:
  - {id: conciseness, description: At most 20 words., grader: rule, rule: {max_words: 20}}
  - {id: completeness, description: Covers every fact that a full answer needs., grader: reference}
  - {id: faithfulness, description: Every claim is supported by the context., grader: judge}
