"""The I/O around the controller."""
