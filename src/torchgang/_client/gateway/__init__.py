"""The process on a login node that runs jobs there for a caller elsewhere. That uses `engines/_login`."""
