"""What every layer shares: settings, URLs, byte ranges, object tables and array files."""
