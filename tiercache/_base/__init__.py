"""Values that every layer shares: settings, URLs, byte ranges, object tables, the wire protocol."""
