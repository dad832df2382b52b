"""Running the user's function or script."""
