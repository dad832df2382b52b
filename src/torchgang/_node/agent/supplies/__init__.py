"""What a node gets ready before an attempt has a supervisor: its data and its packages."""
