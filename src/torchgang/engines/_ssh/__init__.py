"""The SSH engine."""
