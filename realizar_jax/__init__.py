"""Language models from GGUF, SafeTensors and APR files as pure JAX functions, with their weights packed."""

import lazy_loader

# The names are in __init__.pyi. Loading them on first use lets the command take charge of Ctrl-C before JAX loads.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
