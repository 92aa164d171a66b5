"""From answers to scores: the protocol, the rules and the judge."""
