"""The I/O around the controller."""

from torchgang._os import system

if system.WINDOWS:
    system.refuse_windows("An engine")
