"""Between models and files: loading, describing, quantising and saving."""

import lazy_loader

# `rj.families` and `rj.lora` are looked up as attributes of this package, perhaps before anything has imported them.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["families", "lora"])
