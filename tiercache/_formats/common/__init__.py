"""Base classes and indexing steps that several formats share. They build on `base.Format`."""
