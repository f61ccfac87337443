"""Parquet files and Delta tables."""
