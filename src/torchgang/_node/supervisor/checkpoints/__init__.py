"""A node's side of checkpoints. All that touches storage runs in threads, beside the supervisor's loop."""
