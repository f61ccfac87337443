"""Ways of reading that know no format: scans, compression and derived blocks."""
