"""The files that a job writes on other machines, as the caller keeps them."""
