"""Datasets, their order, and batching. Nothing here imports a framework."""
