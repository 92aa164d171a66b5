"""Find out whether a prompt change is really better."""

__version__ = "0.1.0"
