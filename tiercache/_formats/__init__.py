"""Formats turn objects into byte ranges, and those into samples."""
