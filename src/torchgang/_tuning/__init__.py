"""Searching hyper-parameters, with a job for each trial."""
