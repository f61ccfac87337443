"""Arrow's IPC files, and the handling of Arrow data that Parquet shares."""
