"""The order in which samples are read. No I/O."""
