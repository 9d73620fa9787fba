"""From a kernel's generator to machine code in this process, by way of a cache on disk."""

import functools
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path

import jax
import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from realizar_jax.ops.cache_folder import cache_folder, read_entry, write_entry
from realizar_jax.ops.cpu import isa as instruction_sets
from realizar_jax.ops.cpu import xla_abi
from realizar_jax.ops.cpu.isa import InstructionSet

type Generator = Callable[..., None]
"""`generator(module, name, isa, *parameters)` writes one function called `name`."""

_PACKAGE = Path(__file__).parents[2]
_lock = threading.Lock()
_addresses: dict[str, int] = {}
_registered: set[str] = set()


def instruction_set() -> InstructionSet | None:
    """The set that kernels are generated for, or None if they cannot run here."""
    return instruction_sets.chosen() if _can_run() else None


def link(generator: Generator, isa: InstructionSet, *parameters: Hashable) -> str:
    """Load a function, and give the name by which other kernels can call it."""
    name = _name(generator, isa, parameters)
    with _lock:
        if name not in _addresses:
            path = cache_folder() / "kernels" / name
            if (machine_code := read_entry(path)) is None:
                write_entry(path, machine_code := _compile(generator, name, isa, parameters))
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(isa))
            engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)
            llvm.add_symbol(name, _addresses[name])
            engine.detach()  # Never freed: XLA's threads may run the code until the process is gone.
    return name


def register(generator: Generator, isa: InstructionSet, *parameters: Hashable) -> str:
    """Load a handler, and give its name for `jax.ffi.ffi_call`."""
    name = link(generator, isa, *parameters)
    with _lock:
        if name not in _registered:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_addresses[name]), platform="cpu")
            _registered.add(name)
    return name


@functools.cache
def _can_run() -> bool:
    if obstacle := _obstacle():
        warnings.warn(f"realizar-jax is using its slow reference path on the CPU: {obstacle}", stacklevel=1)
    return obstacle is None


def _obstacle() -> str | None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if os.name != "posix" or not instruction_sets.supported():
        return "its kernels need Linux or macOS on x86-64 with AVX2 or on Arm with the dot product"
    try:
        llvm.check_jit_execution()
        difference = xla_abi.mismatch(xla_abi.installed_header())
    except OSError as error:
        return str(error)
    return difference and f"this jaxlib's foreign function interface is not the one it knows ({difference})"


def _name(generator: Generator, isa: InstructionSet, parameters: tuple[Hashable, ...]) -> str:
    """It covers all that the code depends on, since XLA's compilation cache remembers a kernel by name alone."""
    digest = hashlib.sha256(repr((_version(), isa.name, parameters)).encode()).hexdigest()[:20]
    return f"realizar_{generator.__name__.removeprefix('write_')}_{digest}"


@functools.cache
def _version() -> str:
    sources = sorted(path for folder in ("ops", "ops/cpu", "weights") for path in (_PACKAGE / folder).glob("*.py"))
    parts = (llvmlite.__version__, llvm.get_process_triple(), xla_abi.installed_header())
    return hashlib.sha256(b"".join([*map(Path.read_bytes, sources), *map(str.encode, parts)])).hexdigest()


def _machine(isa: InstructionSet) -> llvm.TargetMachine:
    features = ",".join(f"+{feature}" for feature in isa.features)
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(isa.cpu, features, jit=True)


def _compile(generator: Generator, name: str, isa: InstructionSet, parameters: tuple[Hashable, ...]) -> bytes:
    source, machine = ir.Module(), _machine(isa)
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    generator(source, name, isa, *parameters)
    module = llvm.parse_assembly(str(source))
    module.verify()
    # The generators have already chosen every vector and how far to unroll.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
