"""Checks a GPU against the CPU reference and times it, with no network and no files. See docs/gpu.md."""
