"""The web dashboard, metrics and health checks."""
