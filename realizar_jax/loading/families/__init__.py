"""The families that load, one file each, and the way to add one."""

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.loading.families import arrangements, rules, usual
from realizar_jax.loading.families.family import Family, Rule
from realizar_jax.loading.families.gemma import GEMMA, GEMMA2, GEMMA3
from realizar_jax.loading.families.gpt2 import GPT2
from realizar_jax.loading.families.llama import LLAMA
from realizar_jax.loading.families.mistral import MISTRAL, MIXTRAL
from realizar_jax.loading.families.phi import PHI
from realizar_jax.loading.families.phi3 import PHI3
from realizar_jax.loading.families.qwen2 import QWEN2
from realizar_jax.loading.families.qwen3 import QWEN3, QWEN3_MOE
from realizar_jax.loading.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from realizar_jax.loading.families.qwen3_next import QWEN3_NEXT
from realizar_jax.loading.layout import Coding, Stored

__all__ = ["Coding", "Family", "Rule", "Stored", "arrangements", "get", "register", "registered", "rules", "usual"]

_QWENS = (QWEN2, QWEN3, QWEN3_MOE, QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE)
_BUILT_IN = (GPT2, LLAMA, MISTRAL, MIXTRAL, PHI, PHI3, GEMMA, GEMMA2, GEMMA3, *_QWENS)
_registered = {family.model_type: family for family in _BUILT_IN}


def register(family: Family) -> None:
    """Let `load` and `save` take this family, in place of any other of the same `model_type`."""
    if not isinstance(family, Family):
        raise InputError(f"register takes a Family, not {type(family).__name__}")
    _registered[family.model_type] = family


def registered() -> tuple[Family, ...]:
    return tuple(_registered.values())


def get(model_type: str) -> Family:
    if model_type not in _registered:
        raise UnsupportedError(f"there is no family {model_type!r} (registered: {', '.join(_registered)})")
    return _registered[model_type]
