"""JSON Lines and plain text."""
