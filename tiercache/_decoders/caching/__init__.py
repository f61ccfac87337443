"""The `Cached` decoder: telling one function from another, and storing its results."""
