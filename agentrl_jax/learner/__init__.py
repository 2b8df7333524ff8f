"""Tree packing, scoring passes and the sharded update."""
