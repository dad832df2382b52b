"""Workers that torch's own elastic agent starts."""
