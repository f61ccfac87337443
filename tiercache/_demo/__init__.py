"""What `tiercache demo` runs."""
