"""Helpers for other libraries. Each module needs its library."""
