"""All that needs no key: small models on this machine, behind the same protocols as hosted ones."""
