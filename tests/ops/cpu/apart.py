"""Running each call of a kernel in a process of its own, where every buffer touches a guard page.

XLA calls a stand-in, which lays the buffers and a call frame out in a file. A generated driver, linked with the
kernel's real machine code, maps the file and makes the call. So the process may as well be qemu's.
"""

import contextlib
import ctypes
import functools
import math
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import jax
import pytest

from realizar_jax.ops import cpu
from realizar_jax.ops.cache_folder import cache_folder, read_entry, write_entry
from realizar_jax.ops.cpu import library, xla_abi
from realizar_jax.ops.cpu.emit import I32, I64, POINTER, VOID, Code, Value

TYPES = xla_abi._TYPES
PAGE = 1 << 16  # The largest that Linux has.
BASE = 1 << 36
SHARED_AND_FIXED, NO_ACCESS, READ, READ_WRITE = 0x11, 0, 1, 3  # As Linux numbers them.
ITEM_BYTES = {"PRED": 1, "S8": 1, "U8": 1, "S16": 2, "U16": 2, "F16": 2, "BF16": 2, "S32": 4, "U32": 4, "F32": 4}
HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(TYPES["CallFrame"]))
STAND_INS = {}
"""XLA keeps a handler for as long as the process lives."""


@dataclass(frozen=True)
class Machine:
    triple: str
    linker: str
    loader: str
    libraries: str
    emulator: tuple[str, ...] = ()

    def skip_if_missing(self):
        for needed in (self.linker, self.loader, *self.emulator[:1]):
            if not shutil.which(needed):
                pytest.skip(f"{needed} is not installed")


X86 = Machine("x86_64-unknown-linux-gnu", "ld", "/lib64/ld-linux-x86-64.so.2", "/lib/x86_64-linux-gnu")
# The oldest core that has the dot product, so that a newer instruction is an error.
ARM = Machine(
    "aarch64-unknown-linux-gnu",
    "aarch64-linux-gnu-ld",
    "/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1",
    "/usr/aarch64-linux-gnu/lib",
    ("qemu-aarch64", "-cpu", "cortex-a76"),
)


class Plan(ctypes.Structure):
    """The start of the file."""

    _fields_ = (
        ("frame", TYPES["CallFrame"]),
        ("api", TYPES["Api"]),
        ("threads", ctypes.c_int64),
        ("protections", ctypes.c_int64 * 3 * 64),
        ("buffers", TYPES["Buffer"] * 64),
        ("dims", ctypes.c_int64 * 8 * 64),
        ("pointers", ctypes.c_int64 * 64),
    )


class ErrorRequest(ctypes.Structure):
    _fields_ = (("size", ctypes.c_int64), ("_", ctypes.c_void_p), ("message", ctypes.c_char_p), ("code", ctypes.c_int))


def write_driver(module, name, isa, kernel):
    """The file is the standard input. Its pool starts a thread for each helper that is asked for."""

    def plan(code, member):
        address = code.builder.inttoptr(code.value(BASE + getattr(Plan, member).offset).raw, POINTER)
        return Value(code, address)

    count = Code(module, "count", [POINTER], POINTER)
    request = xla_abi.Struct("ThreadPool_NumThreads_Args", count.arguments[0])
    request.get("num_threads").store(plan(count, "threads").load(I64))
    count.finish(count.value(None, POINTER))

    summon = Code(module, "summon", [POINTER], POINTER)
    request, nothing = xla_abi.Struct("ThreadPool_Schedule_Args", summon.arguments[0]), summon.value(None, POINTER)
    summon.call("pthread_create", I32, summon.stack(8), nothing, request.get("task"), request.get("data"))
    summon.finish(nothing)

    code = Code(module, "_start", [POINTER])
    size = code.call("lseek", I64, *map(code.value, (0, 0, os.SEEK_END)))
    flags = (NO_ACCESS, SHARED_AND_FIXED, 0, 0)
    code.call("mmap", I64, code.value(BASE), size, *map(code.value, flags))
    code.call("mprotect", I32, *map(code.value, (BASE, PAGE, READ_WRITE)))
    with code.loop(Plan.protections.size, step=24) as offset:
        code.call("mprotect", I32, *((plan(code, "protections") + offset + 8 * i).load(I64) for i in range(3)))
    functions = {"ThreadPool_NumThreads": count.function, "ThreadPool_Schedule": summon.function}
    xla_abi.Struct("Api", plan(code, "api")).fill(**{key: code.address_of(f) for key, f in functions.items()})
    code.call(kernel, POINTER, plan(code, "frame"))
    code.call("_exit", VOID, code.value(0))
    code.finish()
    code.function.attributes.alignstack = 16


@functools.cache
def item_bytes():
    codes = dict(re.findall(r"XLA_FFI_DataType_(\w+) = (\d+)", xla_abi.installed_header()))
    return {int(codes[name]): size for name, size in ITEM_BYTES.items()}


def listed(side, member):
    pointers = ctypes.cast(getattr(side, member), ctypes.POINTER(ctypes.POINTER(TYPES["Buffer"])))
    return [pointer.contents for pointer in pointers[: side.size]]


def dims(buffer):
    return ctypes.cast(buffer.dims, ctypes.POINTER(ctypes.c_int64))[: buffer.rank]


def size(buffer):
    return math.prod(dims(buffer)) * item_bytes()[buffer.dtype]


def lay_out(frame, threads, *, at_end):
    """Gives the file's bytes, and the offset there of each of XLA's buffers, by its address.

    Arguments are read-only. A result starts as NaN, unless it is an argument too.
    """
    arguments, results = listed(frame.args, "args"), listed(frame.rets, "rets")
    given, written = ({(buffer.data, size(buffer)) for buffer in side} for side in (arguments, results))
    plan, image, offsets = Plan(threads=threads), bytearray(2 * PAGE), {}
    for index, buffer in enumerate(arguments + results):
        key = address, length = buffer.data, size(buffer)
        if key not in offsets:
            spare = -length % PAGE
            offsets[key] = len(image) + spare * at_end
            plan.protections[index][:] = BASE + len(image), length + spare, READ_WRITE if key in written else READ
            image += b"\xff" * (length + spare + PAGE)
            if key in given:
                image[offsets[key] : offsets[key] + length] = ctypes.string_at(address, length)
        plan.dims[index][: buffer.rank] = dims(buffer)
        shape = BASE + Plan.dims.offset + index * ctypes.sizeof(plan.dims[0])
        plan.buffers[index] = TYPES["Buffer"](data=BASE + offsets[key], rank=buffer.rank, dims=shape)
        plan.pointers[index] = BASE + Plan.buffers.offset + index * ctypes.sizeof(buffer)
    plan.frame.api, plan.frame.args.args = BASE + Plan.api.offset, BASE + Plan.pointers.offset
    plan.frame.rets.rets = plan.frame.args.args + 8 * len(arguments)
    image[: ctypes.sizeof(plan)] = bytes(plan)
    return image, {key: offsets[key] for key in written}


@dataclass
class Apart:
    machine: Machine
    folder: Path
    threads: int = 3
    objects: dict = field(default_factory=dict)

    def link(self, generator, isa, *parameters):
        name = library._name(generator, isa, parameters)
        if name not in self.objects:
            self.objects[name] = self.folder / f"{name}.o"
            compile = functools.partial(library._compile, generator, name, isa, parameters)
            if (machine_code := read_entry(kept := cache_folder() / "kernels" / name)) is None:
                write_entry(kept, machine_code := compile())
            self.objects[name].write_bytes(machine_code)
        return name

    def register(self, generator, isa, *parameters):
        name, machine = self.link(generator, isa, *parameters), self.machine
        program, target = self.folder / name, f"{name}_apart"
        if not program.exists():
            (driver := self.folder / "driver.o").write_bytes(library._compile(write_driver, "", isa, (name,)))
            system = [f"{machine.libraries}/libc.so.6", "-rpath", machine.libraries, "-I", machine.loader]
            subprocess.run(
                [machine.linker, "-z", "muldefs", "-o", program, driver, *self.objects.values(), *system], check=True
            )
        if target not in STAND_INS:
            STAND_INS[target] = StandIn()
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(STAND_INS[target].handler), platform="cpu")
        STAND_INS[target].run = functools.partial(self.run, program)
        return target

    def run(self, program, frame):
        """Twice: the buffers begin at a guard page, and then they end at one."""
        for at_end in (False, True):
            image, results = lay_out(frame, self.threads, at_end=at_end)
            with tempfile.TemporaryFile() as file:
                file.write(image)
                file.seek(0)
                subprocess.run([*self.machine.emulator, program], stdin=file, cwd=self.folder, check=True, timeout=300)
                os.preadv(file.fileno(), [image], 0)
        for (address, length), offset in results.items():
            ctypes.memmove(address, bytes(image[offset : offset + length]), length)


class StandIn:
    def __init__(self):
        self.handler, self.run = HANDLER(self.handle), None

    def handle(self, pointer):
        frame = pointer.contents
        api = TYPES["Api"].from_address(frame.api)
        if frame.extension_start:
            metadata = TYPES["Metadata_Extension"].from_address(frame.extension_start).metadata
            TYPES["Metadata"].from_address(metadata).api_version = api.api_version
            return None
        try:
            return self.run(frame)
        except Exception as error:
            request = ErrorRequest(ctypes.sizeof(ErrorRequest), None, str(error).encode(), 2)
            return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(api._Error_Create)(ctypes.byref(request))


@contextlib.contextmanager
def apart(isa, machine):
    """Within this, the CPU's operations use that set, and run apart."""
    machine.skip_if_missing()
    library._version()
    library.llvm.initialize_all_targets()
    library.llvm.initialize_all_asmprinters()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        runner = Apart(machine, Path(folder))
        patch.setattr(library.llvm, "get_process_triple", lambda: machine.triple)
        patch.setattr(library, "link", runner.link)
        for module in (library, cpu):
            patch.setattr(module, "register", runner.register)
            patch.setattr(module, "instruction_set", lambda: isa)
        patch.setenv("REALIZAR_THREADS", "64")
        jax.clear_caches()
        try:
            yield runner
        finally:
            jax.clear_caches()
