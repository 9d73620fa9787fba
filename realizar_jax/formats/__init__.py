"""Files as metadata and named, memory-mapped tensors. Nothing here knows what a model is."""
