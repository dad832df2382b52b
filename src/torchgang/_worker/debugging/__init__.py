"""Debuggers in a worker, whose user is at the job's caller."""
