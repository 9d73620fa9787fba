"""Which kernels serve which platform."""

import importlib
from typing import Any, NamedTuple, Protocol, cast

from jax.typing import DTypeLike

from realizar_jax.ops.options import Options
from realizar_jax.weights.packed import Weight

_MODULES = {"cpu": "realizar_jax.ops.cpu", "cuda": "realizar_jax.ops.gpu"}
PLATFORMS = tuple(_MODULES)


class AttentionKind(NamedTuple):
    """What a back end needs to know of an attention, to choose its kernel."""

    head_size: int
    cache_dtype: DTypeLike
    pairs: int
    options: Options


class DeltaKind(NamedTuple):
    key_size: int
    value_size: int
    sharing: int
    """How many value heads have the same query and key."""
    options: Options


class Backend(Protocol):
    """A module with a function for each operation. Each falls back on the definition for what it cannot serve.

    It may also have `project_back`, `attend_back` and `settle`, for reverse mode, and `turn_pages`.
    """

    def project(self, call: Any) -> Any: ...

    def attend(self, call: Any) -> Any: ...

    def recur(self, call: Any) -> Any: ...

    def takes_mapped_axes(self, call: Any) -> bool:
        """Whether a kernel serves this call with the axes that vmap has put before its cache."""

    def matmul_kernel(self, weight: Weight, options: Options, tokens: int = 1) -> str | None:
        """The name of the kernel that multiplies that many tokens by `weight`, or None if the definition does."""

    def attention_kernel(self, kind: AttentionKind) -> str | None: ...

    def delta_kernel(self, kind: DeltaKind) -> str | None: ...


def backend(platform: str | None, options: Options) -> Backend | None:
    """Imported on first use, so that nobody waits for another platform's compiler to load."""
    if options.kernels == "reference" or platform not in _MODULES or (options.kernels, platform) == ("xla", "cpu"):
        return None
    return cast(Backend, importlib.import_module(_MODULES[platform]))
