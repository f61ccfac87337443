"""The work behind the commands: warming, estimating, indexing and packing."""
