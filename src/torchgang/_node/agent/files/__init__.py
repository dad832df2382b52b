"""The files that a job writes on a node: finding them, sending them, and getting those of others."""
