"""Errors, options and settings, which everything else builds on."""
