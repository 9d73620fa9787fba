"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable

from realizar_jax.errors import InputError


def as_stops(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(one, str) and one for one in stops):
        raise InputError(f"stop must be a string or several, none of them empty, not {stop!r}")
    return stops


class StopFilter:
    """Passes text on up to the first stop string to be completed, holding back what may turn out to start one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str, *, last: bool = False) -> str:
        """The text that is now certain. With the `last` piece, that is all of it."""
        text = self._held + piece
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last else next(i for i in range(len(text) + 1) if self._may_start(text[i:]))
        self._held = text[certain:]
        return text[:certain]

    def _may_start(self, text: str) -> bool:
        return not text or any(stop.startswith(text) for stop in self._stops)
