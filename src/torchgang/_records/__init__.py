"""A job's record on disk, and what is read from it."""
