"""Studies of a model: traces, perplexity, gradients, and comparisons with other engines."""
