"""The Slurm engine."""
