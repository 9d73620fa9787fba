"""Weights that stay packed: the block formats, and their layouts in memory."""
