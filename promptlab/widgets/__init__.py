"""Notebook widgets: thin fronts that edit the experiment file and show results."""
