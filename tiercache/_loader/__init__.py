"""The framework-neutral loader."""
