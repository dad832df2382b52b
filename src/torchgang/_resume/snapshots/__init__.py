"""Taking, keeping and finding the snapshots of `tg.steps`."""
