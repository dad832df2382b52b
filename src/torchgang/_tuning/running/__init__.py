"""Running trials side by side, for `Gang.tune` and for `compat.ray_tune`."""
