"""The operations that a transformer is made of: a `jax.numpy` definition each, with kernels behind it."""

from realizar_jax.ops.attention import Attend, attend, rope, soft_cap
from realizar_jax.ops.delta import Recur, recur
from realizar_jax.ops.norm import layer_norm, rms_norm
from realizar_jax.ops.options import Options
from realizar_jax.ops.projection import Project, project

__all__ = [
    "Attend",
    "Options",
    "Project",
    "Recur",
    "attend",
    "layer_norm",
    "project",
    "recur",
    "rms_norm",
    "rope",
    "soft_cap",
]
