"""A loop's place in its data."""
