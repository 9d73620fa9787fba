"""Which layers stay on a device, given a budget."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from realizar_jax import display
from realizar_jax.errors import InputError, MemoryBudgetError
from realizar_jax.model.values import as_count
from realizar_jax.placement.footprint import Footprint
from realizar_jax.placement.layouts import held_bytes, layer_bytes
from realizar_jax.placement.pace import SHORTEST_CACHE

SHARE_OF_FREE = 0.9
USUAL_CONTEXT = 2048
_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+) *(?:([kmgt])(i?))?b?")
_LEAST_BUDGET = 1e5  # Anything less was meant in another unit.


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """For `batch` rows of `context` tokens. Bytes are those of each device."""

    mode: Literal["resident", "streamed", "too large"]
    batch: int
    context: int
    weights: int
    """In memory at once, with the room that streamed layers pass through."""
    cache: int
    scratch: int
    runtime: int
    """On a CPU, Python and JAX themselves."""
    budget: int
    streamed_layers: tuple[int, ...]
    streamed_bytes: int
    longest_context: int
    """That fits beside these weights, for `batch` rows."""
    largest_batch: int
    """That fits beside these weights, with `context` tokens a row."""

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch + self.runtime

    def require_fit(self) -> None:
        if self.mode == "too large":
            least = "with its layers streamed, the" if self.streamed_layers else "the"
            raise MemoryBudgetError(
                f"{least} model needs {display.size(self.total)} on a device for {self.batch} x {self.context} "
                f"tokens, and the memory budget is {display.size(self.budget)}"
            )

    def fields(self) -> dict[str, Any]:
        sizes = ("weights", "cache", "scratch", "runtime", "total", "budget")
        streamed = f"{len(self.streamed_layers)} layers, {display.size(self.streamed_bytes)}"
        return (
            {"mode": self.mode, "for": f"{self.batch:,} x {self.context:,} tokens"}
            | {name: display.size(getattr(self, name)) for name in sizes if getattr(self, name)}
            | ({"streamed": streamed} if self.streamed_layers else {})
            | {"longest context": f"{self.longest_context:,}", "largest batch": f"{self.largest_batch:,}"}
        )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"total": self.total}

    def _repr_html_(self) -> str:
        return display.fields_table(self.fields(), "Memory plan")

    def __str__(self) -> str:
        return display.fields_text(self.fields())


def as_budget(given: Any) -> int:
    size = given
    if isinstance(given, str) and (found := _SIZE.fullmatch(given.strip().lower())):
        size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not isinstance(size, numbers.Real) or not _LEAST_BUDGET <= float(size) < 2**62:
        raise InputError(f"a memory budget is a number of bytes, or a size such as 1.5GB or 24GiB, not {given!r}")
    return int(float(size))


def make_plan(
    outlines: Mapping[str, Any],
    footprint: Footprint,
    budget: int,
    batch: int = 1,
    context: int | None = None,
    *,
    is_limit: bool,
) -> MemoryPlan:
    """With no `context`, it leaves room for the usual one if it can.

    If the budget is no limit to later work, it streams only a model that does not fit beside the shortest cache.
    """
    batch, most = as_count("batch", batch), footprint.config.context_length
    layers, sizes = footprint.config.layers, layer_bytes(outlines)
    held, available = functools.partial(held_bytes, sizes, footprint.platform), budget - footprint.runtime

    def spaced(count: int) -> tuple[int, ...]:
        """Evenly, so that the resident layers run while the next streamed one arrives."""
        return tuple((2 * turn + 1) * layers // (2 * count) for turn in range(count))

    all_that_can = spaced(0 if footprint.mesh else layers)
    if context is None:
        tried = [all_that_can] if is_limit else [(), all_that_can]
        fitting = (footprint.longest_context(batch, available - held(each)) for each in tried)
        context = min(next(filter(None, fitting), SHORTEST_CACHE), USUAL_CONTEXT, most)
    elif (context := as_count("context", context)) > most:
        raise InputError(f"{context} tokens do not fit in the model's context of {most}")
    least = footprint.working(batch, footprint.length_for(context, batch, 0))
    choices = map(spaced, range(len(all_that_can)))
    streamed = next((each for each in choices if held(each) + least <= available), all_that_can)
    room = available - held(streamed)
    length = footprint.length_for(context, batch, room)
    return MemoryPlan(
        mode="too large" if least > room else "streamed" if streamed else "resident",
        batch=batch,
        context=context,
        weights=held(streamed),
        cache=footprint.cache(batch, length),
        scratch=footprint.scratch(batch, length),
        runtime=footprint.runtime,
        budget=budget,
        streamed_layers=streamed,
        streamed_bytes=sum(sizes[each] for each in streamed),
        longest_context=footprint.longest_context(batch, room),
        largest_batch=footprint.largest_batch(context, room),
    )
