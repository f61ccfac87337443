"""Ways of indexing and reading that several formats share: scans, compression, derived blocks and columns."""
