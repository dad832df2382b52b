"""A worker that stays, and serves a session's calls. `_client/session` is the other half."""
