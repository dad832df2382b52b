"""Decides ranks, devices, restarts and the root cause. Nothing here does I/O or reads a clock."""
