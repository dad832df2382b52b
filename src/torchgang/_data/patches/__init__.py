"""Changes that make libraries take shards. Nothing changes for any other dataset."""
