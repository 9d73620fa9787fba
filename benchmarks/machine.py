"""The processor that a build is for and a measurement is taken on. Linux only."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from realizar_jax.ops.cache_folder import cache_folder

_IDENTITY = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


def processor() -> dict[str, str]:
    """Its name, and everything that a native build depends on."""
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    return {key: fields[key] for key in (*_IDENTITY, "flags", "Features") if key in fields}


def processor_name() -> str:
    """With its family and model numbers, since a virtual machine gives only the brand."""
    fields = processor()
    return ", ".join(f"{key} {value}".removeprefix("model name ") for key, value in fields.items() if key in _IDENTITY)


def cores() -> list[int]:
    """One logical processor for each core that we may use: two threads on a core slow every engine down."""
    by_core: dict[str, int] = {}
    for index in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{index}/topology/thread_siblings_list").read_text()
        by_core.setdefault(siblings, index)
    return list(by_core.values())


def others_seconds(cores: Sequence[int], children: Iterable[int]) -> float:
    """A clock of the time that these cores give to anything but this process, these children, and those now ended."""
    ticks = 0
    for name, *columns in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in {f"cpu{index}" for index in cores}:
            user, nice, system, _idle, _waiting, interrupts, soft_interrupts, stolen = map(int, columns[:8])
            ticks += user + nice + system + interrupts + soft_interrupts + stolen
    for child in children:
        ticks -= sum(map(int, Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()[11:13]))
    own = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") - (own.user + own.system + own.children_user + own.children_system)


def drop_streamed_pages() -> None:
    """This process's streamed layers must then come from the disk, as where memory is really short."""
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and link.readlink().is_relative_to(cache_folder()):
            os.fsync(int(link.name))
            os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)
