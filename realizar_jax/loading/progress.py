"""A progress bar that appears only once the work has proved long."""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

DELAY_SECONDS = 1.0


@contextmanager
def progress(title: str, total: int, *, hidden: bool = False) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done. Draws in a terminal, or a notebook with ipywidgets."""
    started, done, bar = time.monotonic(), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is None and not hidden and time.monotonic() - started >= DELAY_SECONDS:
            bar = stack.enter_context(_bar(title, total))
        if bar is not None:
            bar(done)

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    console = Console(file=sys.stderr)
    hidden = not (importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal)
    columns = (title, BarColumn(), TaskProgressColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
