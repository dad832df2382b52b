"""The caller's side: `Gang`, `Job`, job records, and what the user sees."""

from torchgang._os import system

if system.WINDOWS:
    system.refuse_windows("Starting or following a job")
