"""Where a shard's rows come from: a table in memory, files, or a Spark DataFrame."""
