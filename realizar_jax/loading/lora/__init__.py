"""Low-rank adapters: make one, attach it to a frozen model, merge it, and load and save it as PEFT does."""

from realizar_jax.loading.lora.adapter import Adapter, attach, init
from realizar_jax.loading.lora.merging import merge
from realizar_jax.loading.lora.peft_files import load, save
from realizar_jax.weights.lora import Factors

__all__ = ["Adapter", "Factors", "attach", "init", "load", "merge", "save"]
