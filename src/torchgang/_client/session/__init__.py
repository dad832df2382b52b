"""Sessions: a job whose workers stay and serve calls. `_worker/session` is the other half."""
