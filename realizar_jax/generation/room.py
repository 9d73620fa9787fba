"""How many rows of a generation run at once, and in how long a cache, given the memory that there is."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp

from realizar_jax import display
from realizar_jax.errors import MemoryBudgetError
from realizar_jax.model.model import Model
from realizar_jax.model.values import bucket
from realizar_jax.ops.mesh import count_groups
from realizar_jax.placement.devices import free_bytes
from realizar_jax.placement.footprint import Footprint
from realizar_jax.placement.layouts import held_bytes, layer_bytes
from realizar_jax.placement.pace import pace_of
from realizar_jax.placement.planning import SHARE_OF_FREE


@dataclass(frozen=True)
class Room:
    """On each device, for caches and scratch."""

    footprint: Footprint
    size: int
    budget: int | None
    usual_dtype: jnp.dtype
    """Of the cache that `load` leaves room for."""

    @classmethod
    def beside(cls, model: Model, cache_dtype: jnp.dtype) -> "Room":
        mesh, budget = model.mesh, model.placement.memory_budget
        footprint = Footprint(model.config, model.platform, cache_dtype, mesh)
        if budget is None:
            return cls(footprint, int(SHARE_OF_FREE * free_bytes(model.device)), None, model.cache_dtype)
        held = held_bytes(layer_bytes(model.weights), model.platform, model.placement.streamed)
        return cls(footprint, budget - footprint.runtime - held, budget, model.cache_dtype)

    @property
    def _groups(self) -> int:
        return count_groups(self.footprint.mesh)

    def staged(self, slots: int) -> int:
        """How many prompts are read at once to refill that many slots."""
        return min(slots, max(pace_of(self.footprint.platform).staged, self._groups))

    def slots(self, rows: int, needed: int) -> int:
        """The usual number for rows of `needed` tokens, halved until they fit."""
        slots = min(rows, pace_of(self.footprint.platform).slots * self._groups)
        while slots > 1 and self._taken(rows, slots, self.footprint.length_for(needed, slots, 0)) > self.size:
            slots = self._groups * bucket(-(-slots // self._groups), 1) // 2 if slots > self._groups else slots // 2
        return slots

    def length(self, rows: int, slots: int, needed: int) -> int:
        spare = self._taken(rows, slots, usual := self.footprint.length_for(needed, slots, self.size))
        return usual if spare <= self.size else self.footprint.length_for(needed, slots, 0)

    def check(self, rows: int, slots: int, length: int) -> None:
        """Only a budget that the user has set is a limit. Free memory comes and goes."""
        if self.budget is not None and (taken := self._taken(rows, slots, length)) > self.size:
            usual = replace(self.footprint, cache_dtype=self.usual_dtype)
            needed = self.budget + taken - self.size
            more = (taken - usual.working(slots, length)) / usual.cache(1, length)
            raise MemoryBudgetError(
                f"{slots} x {length} tokens need {display.size(needed)} with the model, and its memory "
                f"budget is {display.size(self.budget)}: ask for fewer, or load it with "
                f"room_for=({slots + max(0, math.ceil(more))}, {length})"
            )

    def _taken(self, rows: int, slots: int, length: int) -> int:
        refilling = self.footprint.cache(self.staged(slots), length) if 1 < slots < rows else 0
        return self.footprint.working(slots, length) + refilling
