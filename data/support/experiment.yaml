# A model-written example: the shop, its policies and its customers are invented.
cases: cases.csv
baseline: {file: prompts/v1.md}
candidate: {file: prompts/v2.md}
intent: Shorter answers that stay correct and kind, in the support chat.

# The keyless local models grade length, completeness and faithfulness. Change this one line to a
# hosted model, such as {name: openai/gpt-5.4-2026-03-05}, and tone and relevance are graded too.
model: {name: local, max_tokens: 96}
