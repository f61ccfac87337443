"""Where cached bytes live, and which of them make room for others."""
