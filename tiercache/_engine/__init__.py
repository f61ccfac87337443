"""The one read path through the tiers. It knows byte ranges, never formats."""
