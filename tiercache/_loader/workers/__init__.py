"""The threads and processes that decode and transform samples."""
