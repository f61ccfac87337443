"""The built-in decoders, which turn the bytes of a field into a value."""
