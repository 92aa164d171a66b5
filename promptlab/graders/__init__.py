"""From answers to scores: rules, model judges and the local entailment checks."""
