"""How requests reach a store: priorities, retries, hedging and parallel listing."""
