"""Changes to torch and other libraries inside a worker."""
