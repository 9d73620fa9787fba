"""Decode kernels for Hopper cards, written for one thread and compiled by Mosaic GPU."""
