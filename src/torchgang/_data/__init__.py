"""Shards: tables that are split among the workers. Only this package needs pyarrow."""
