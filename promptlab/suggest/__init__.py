"""Steps 1 and 2: what changed between two prompts, and the dimensions that follow from it."""
