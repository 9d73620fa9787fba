"""Thin adapters for other libraries. Each module needs its own extra."""
