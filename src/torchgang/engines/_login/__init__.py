"""Using a cluster through its login node: the caller's side. The other is `_client/gateway`."""
