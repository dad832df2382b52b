"""The formats of pickled values and of tables."""
