"""Writing models as GGUF, SafeTensors and APR files."""

from realizar_jax.loading.saving.api import convert, save, write

__all__ = ["convert", "save", "write"]
