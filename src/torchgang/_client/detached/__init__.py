"""Jobs that outlive their caller."""
