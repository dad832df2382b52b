"""A worker's side of checkpoints. Nodes need share no files, as the controller keeps them."""
