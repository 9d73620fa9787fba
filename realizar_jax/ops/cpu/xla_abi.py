"""The part of XLA's foreign function interface that kernels use, declared once by field name."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from llvmlite import ir

from realizar_jax.ops.cpu.emit import I32, I64, POINTER, Code, Value

_API_MAJOR = 0
_METADATA_EXTENSION = 1
_TYPES: dict[str, Any] = {"pointer": ctypes.c_void_p, "int64": ctypes.c_int64, "int32": ctypes.c_int32}
_IR_TYPES = {ctypes.c_void_p: POINTER, ctypes.c_int64: I64, ctypes.c_int32: I32}
_HEAD = "struct_size:int64 extension_start"
# Each structure's leading fields, less the prefix `XLA_FFI_`. A field is a pointer unless it says otherwise.
# Those that start with an underscore are only stepped over, so XLA may rename them.
_DECLARATIONS = {
    "InternalExtension": "struct_size:int64 type:int32 next",
    "Api_Version": f"{_HEAD} major_version:int32 minor_version:int32",
    "Metadata": "struct_size:int64 api_version:Api_Version traits:int32",
    "Metadata_Extension": "extension_base:InternalExtension metadata",
    "Buffer": f"{_HEAD} dtype:int32 data rank:int64 dims",
    "Args": f"{_HEAD} size:int64 types args",
    "Rets": f"{_HEAD} size:int64 types rets",
    "CallFrame": f"{_HEAD} api ctx stage:int32 args:Args rets:Rets",
    "Error_Destroy_Args": f"{_HEAD} error",
    "ThreadPool_Schedule_Args": f"{_HEAD} ctx task data",
    "ThreadPool_NumThreads_Args": f"{_HEAD} ctx num_threads",
    "Api": f"{_HEAD} api_version:Api_Version _internal_api _Error_Create _Error_GetMessage Error_Destroy "
    "_Handler_Register _Stream_Get _Type_Register _ExecutionContext_Get _State_Set _State_Get _DeviceMemory_Allocate "
    "_DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads",
}
_FIELDS = {
    name: {field: kind or "pointer" for field, _, kind in (word.partition(":") for word in text.split())}
    for name, text in _DECLARATIONS.items()
}
for _name, _fields in _FIELDS.items():
    _TYPES[_name] = type(_name, (ctypes.Structure,), {"_fields_": [(f, _TYPES[kind]) for f, kind in _fields.items()]})


def installed_header() -> str:
    return (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text(encoding="utf-8")


def mismatch(header: str) -> str | None:
    """How `c_api.h` differs from the declarations here, if it does."""
    header = re.sub(r"//.*|XLA_FFI_(?!API)", "", header)
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", header)
    if _version(header, "MAJOR") != _API_MAJOR or f"Extension_Metadata = {_METADATA_EXTENSION}," not in header:
        return "its version is another"
    for name, fields in _FIELDS.items():
        body = re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)
        found = [(field, _kind(text)) for text, field in re.findall(r"\s*([^;]+?)\s*(\w+);", body[1] if body else "")]
        if len(found) < len(fields) or not all(map(_same_field, fields.items(), found)):
            return f"XLA_FFI_{name} has other fields"
    return None


def _same_field(ours: tuple[str, str], theirs: tuple[str, str]) -> bool:
    return ours == theirs or (ours[0].startswith("_") and ours[1] == theirs[1])


def _version(header: str, part: str) -> int:
    found = re.search(rf"#define XLA_FFI_API_{part} (\d+)", header)
    return int(found[1]) if found else -1


def _kind(c_type: str) -> str:
    if c_type.endswith("*"):
        return "pointer"
    small = ("int", "InternalExtension_Type", "DataType", "ExecutionStage", "Handler_Traits")
    return "int64" if c_type in ("size_t", "int64_t") else "int32" if c_type in small else c_type


@dataclass(frozen=True)
class Struct:
    """A pointer to one of the structures, in a kernel."""

    name: str
    address: Value

    def _at(self, field: str) -> Value:
        return self.address + getattr(_TYPES[self.name], field).offset

    def get(self, field: str) -> Value:
        return self._at(field).load(_IR_TYPES[_TYPES[_FIELDS[self.name][field]]])

    def inner(self, field: str) -> "Struct":
        return Struct(_FIELDS[self.name][field], self._at(field))

    def fill(self, **values: Value | int | None) -> None:
        for field, value in {
            "struct_size": ctypes.sizeof(_TYPES[self.name]),
            "extension_start": None,
            **values,
        }.items():
            self._at(field).store(self.address.code.value(value, _IR_TYPES[_TYPES[_FIELDS[self.name][field]]]))


def call_api(frame: Struct, function: str, **arguments: Value) -> Value:
    """Call one of XLA's functions, and say whether it worked."""
    code, api = frame.address.code, Struct("Api", frame.get("api"))

    def call(name: str, **values: Value) -> Value:
        request = Struct(f"{name}_Args", code.stack(ctypes.sizeof(_TYPES[f"{name}_Args"])))
        request.fill(**values)
        return code.call(api.get(name), POINTER, request.address)

    error = call(function, ctx=frame.get("ctx"), **arguments)
    with code.when(error.equals(None) ^ 1):
        call("Error_Destroy", error=error)
    return error.equals(None)


class Handler(Code):
    """The entry point of a kernel that XLA calls."""

    def __init__(self, module: ir.Module, name: str) -> None:
        super().__init__(module, name, [POINTER], POINTER)
        self.frame = Struct("CallFrame", self.arguments[0])
        self._taken = {"args": 0, "rets": 0}
        extension = Struct("Metadata_Extension", self.frame.get("extension_start"))
        with self.when(extension.address.equals(None) ^ 1):  # noqa: SIM117
            # XLA asks a handler once, when it is registered, which version it was written for.
            with self.when(extension.inner("extension_base").get("type").equals(_METADATA_EXTENSION)):
                metadata = Struct("Metadata", extension.get("metadata"))
                minor = _version(installed_header(), "MINOR")
                metadata.inner("api_version").fill(major_version=_API_MAJOR, minor_version=minor)
                self.succeed()

    def next_argument(self) -> "Buffer":
        return self._next("args")

    def next_result(self) -> "Buffer":
        return self._next("rets")

    def succeed(self) -> None:
        self.finish(self.value(None, POINTER))

    def _next(self, side: str) -> "Buffer":
        address = (self.frame.inner(side).get(side) + 8 * self._taken[side]).load(POINTER)
        self._taken[side] += 1
        return Buffer("Buffer", address)


class Buffer(Struct):
    @property
    def data(self) -> Value:
        return self.get("data")

    def size(self, axis: int) -> Value:
        return (self.get("dims") + 8 * (axis if axis >= 0 else self.get("rank") + axis)).load(I64)
