"""Turning small files into WebDataset shards."""
