"""The jobs that the notebooks, the Python API and the command line share."""
