"""Checking a target, pickling its call, and telling it from others."""
