"""The supervisor, which is the parent of one attempt's workers on one node."""
