"""The transformer: its config, weights, cache and pure functions."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["blocks", "edits"])  # They are public names.
