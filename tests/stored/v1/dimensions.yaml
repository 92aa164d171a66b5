version: 1
dimensions:
  - id: concise
    description: Says no more than is needed.
    grader: pairwise
    margin: 0.1
  - id: short
    grader: rule
    rule:
      max_words: 1
    required: true
