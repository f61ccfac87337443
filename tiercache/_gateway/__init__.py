"""A read-only S3 endpoint on loopback, which is a client of the daemon."""
