"""The user's side of a debugger: a prompt or an editor's port, and the way from there to a job's pauses."""
