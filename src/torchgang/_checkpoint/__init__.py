"""Storing checkpoints, and serving the workers' saves and loads."""
