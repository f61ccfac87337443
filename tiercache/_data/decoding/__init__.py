"""The built-in decoders other than the one for images."""
