"""What a source such as "owner/name:Q4_K_M" or a path refers to, and which of its files holds the weights."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.formats.apr import read_apr
from realizar_jax.formats.files import Format, Opener, format_by_content, map_file
from realizar_jax.formats.gguf import part_names, read_gguf
from realizar_jax.formats.safetensors import read_index, read_safetensors, read_shards
from realizar_jax.formats.tensor import Contents

INDEX = "model.safetensors.index.json"

_HUB_PREFIX = "hf://"
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_FORMATS: dict[str, Format] = {".gguf": "gguf", ".apr": "apr", ".safetensors": "safetensors"}
_FILE_SUFFIXES = (*_FORMATS, ".json", ".bin")
_QUANT = re.compile(r"(?<![A-Z\d])((?:UD-)?[IT]?Q\d(?:_[A-Z\d]{1,3})*|(?:BF|FP?)(?:16|32)|MXFP4(?:_MOE)?)(?![A-Z\d])")


@dataclass(frozen=True)
class Source:
    """A local folder or a hub repository."""

    label: str
    names: Collection[str]
    fetch: Callable[[Iterable[str]], Path]
    """Makes these files local, and returns the folder that their names are relative to."""
    entry: str | None
    """The file of weights, or the index of SafeTensors shards. None if there is no such file."""
    format: Format | None
    """The entry's, by its content if it is local, and otherwise by its name."""
    peek: Callable[[Collection[str]], tuple[Path, Opener]] | None = None
    """If given, stands in for `fetch` on files of weights, which are then not downloaded."""

    def contents(self) -> Contents:
        """The entry's metadata and tensors, with those of its other parts or shards, fetched if need be."""
        if self.entry is None:
            raise self.no_weights()
        if self.entry == INDEX:
            shards = read_index(self.fetch([INDEX]) / INDEX)
            folder, open = self._reach(shards)
            return Contents({}, read_shards(folder, shards, open), tuple(folder / shard for shard in shards))
        folder, open = self._reach(part_names(self.entry))
        path = folder / self.entry
        if self.format == "safetensors":
            return Contents({}, read_safetensors(path, open), (path,))
        return read_apr(path, open) if self.format == "apr" else read_gguf(path, open)

    def _reach(self, names: Collection[str]) -> tuple[Path, Opener]:
        return self.peek(names) if self.peek else (self.fetch(names), map_file)

    def fetch_present(self, names: Iterable[str]) -> Path:
        return self.fetch(name for name in names if name in self.names)

    def no_weights(self) -> FileError | UnsupportedError:
        if pickles := sorted(name for name in self.names if re.fullmatch(r"pytorch_model.*\.bin|.*\.pth?", name)):
            return UnsupportedError(f"{self.label} has only PyTorch pickles ({pickles[0]}); convert to SafeTensors")
        return FileError(f"{self.label} has no .gguf file, .apr file, model.safetensors or {INDEX}")


def resolve(source: str | os.PathLike[str], *, headers_only: bool = False) -> Source:
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"a source is a hub id or a path, not {source!r}")
    location, _, quant = text.removeprefix(_HUB_PREFIX).partition(":")
    if text.startswith(_HUB_PREFIX):
        return _from_hub(location, quant, headers_only)
    try:
        if (path := expand(text)).exists():
            return _from_folder(path, "") if path.is_dir() else _from_file(path)
        folder, _, label = text.rpartition(":")
        if folder and expand(folder).is_dir():
            return _from_folder(expand(folder), label)
        hub_id = _HUB_ID.fullmatch(location) if isinstance(source, str) else None
        if hub_id and Path(hub_id[1]).is_dir():
            raise FileError(f"{text} does not exist in the folder {hub_id[1]} (for the hub, write {_HUB_PREFIX}{text})")
    except OSError as error:
        raise FileError(f"{text} cannot be read: {error.strerror}") from error
    if hub_id and (quant or not location.lower().endswith(_FILE_SUFFIXES)):
        return _from_hub(location, quant, headers_only)
    bare_word = isinstance(source, str) and re.fullmatch(r"[\w-]+", text)
    raise FileError(f"{text} does not exist" + (" (a hub id has the form owner/name)" if bare_word else ""))


def expand(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser raises on a file named "~draft")


def _from_file(path: Path) -> Source:
    if path.name in ("config.json", "tokenizer.json"):
        return _from_folder(path.parent, "")
    names = [other.name for other in path.parent.iterdir()]
    format = _local_format(path)
    is_shard = format == "safetensors" and INDEX in names and path.name in read_index(path.with_name(INDEX))
    return Source(str(path.parent.absolute()), names, lambda _: path.parent, INDEX if is_shard else path.name, format)


def _from_folder(folder: Path, quant: str) -> Source:
    names = [path.name for path in folder.iterdir()]
    entry = _choose(str(folder), names, quant)
    return Source(str(folder), names, lambda _: folder, entry, _local_format(folder / entry) if entry else None)


def _from_hub(repo_id: str, quant: str, headers_only: bool) -> Source:
    from realizar_jax.loading.hub import Repository  # the hub's client is slow to import

    repository = Repository(repo_id)
    label = f"the downloaded copy of {repo_id} (the hub cannot be reached)" if repository.offline else repo_id
    entry = _choose(label, repository.names, quant)
    format = _format_by_name(entry) if entry else None
    return Source(label, repository.names, repository.fetch, entry, format, repository.peek if headers_only else None)


def _local_format(path: Path) -> Format:
    """A file that shows no format goes to the reader that its name suggests, which will say what is wrong with it."""
    with contextlib.suppress(FileError):
        if format := format_by_content(path):
            return format
    return _format_by_name(path.name) or "gguf"


def _format_by_name(name: str) -> Format | None:
    return "safetensors" if name == INDEX else _FORMATS.get(PurePosixPath(name).suffix.lower())


def _choose(label: str, names: Collection[str], quant: str) -> str | None:
    """SafeTensors in the order that transformers looks for them, unless a quantisation is asked for; then GGUF, APR."""
    visible = sorted(name for name in names if not PurePosixPath(name).name.startswith("."))
    if not quant:
        for name in ("model.safetensors", INDEX):
            if name in names:
                return name
        others = [name for name in visible if _format_by_name(name) == "safetensors" and "/" not in name]
        if len(others) == 1 and "config.json" in names:
            return others[0]

    quants = {name: _quant_of(name) for name in visible if _is_model_file(name)}
    matches = [name for name in quants if not quant or quant.upper() in (quants[name].upper(), name.upper())]
    matches = [name for name in matches if _format_by_name(name) == "gguf"] or matches
    if len(matches) == 1:
        return matches[0]
    if not quant and not matches:
        return None
    labels = list(quants.values())
    choices = ", ".join(sorted(short if labels.count(short) == 1 else name for name, short in quants.items()))
    if matches:
        raise FileError(f"{label} has several model files; after a colon, name one of: {choices}")
    raise FileError(f"{label} has no GGUF or APR file for {quant}; it has: {choices or 'none'}")


def _is_model_file(name: str) -> bool:
    """Vision projectors, importance matrices and later parts of a split file sit beside models, and are none."""
    lower = name.lower()
    accessory = "mmproj" in lower or ("imatrix" in lower and _quant_of(name) == name)
    return _format_by_name(name) in ("gguf", "apr") and not accessory and part_names(name)[0] == name


def _quant_of(name: str) -> str:
    """The quantisation in a file's name, such as Q4_K_M. A file with none goes by its whole name."""
    found = _QUANT.findall(name.upper())
    return found[-1] if found else name
