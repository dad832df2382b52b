"""Choosing the files that travel with a job."""
