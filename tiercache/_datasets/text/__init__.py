"""Documents as tokens, packed into rows for a language model."""
