"""Pure functions over counts and DataFrames. Nothing here reads, writes or calls."""
