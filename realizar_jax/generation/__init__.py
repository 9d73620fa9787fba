"""Choosing tokens, the decode loop, and text in and out."""
