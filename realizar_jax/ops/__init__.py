"""The operations that a transformer is made of: a `jax.numpy` definition each, with kernels behind it."""

from realizar_jax.ops.attention import Attend, attend, rope
from realizar_jax.ops.norm import rms_norm
from realizar_jax.ops.options import Options
from realizar_jax.ops.projection import Project, project

__all__ = ["Attend", "Options", "Project", "attend", "project", "rms_norm", "rope"]
