"""The transformer: its config, weights, cache and pure functions."""
