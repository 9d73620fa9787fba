"""`info`: what a model is, from its headers."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import write, write_fields, write_json
from realizar_jax.display import size
from realizar_jax.loading.describe import Description, TensorInfo
from realizar_jax.placement.devices import describe_device, resolve_device


def info(source: options.Source, override: options.Override = None, as_json: options.AsJson = False) -> None:
    """Describe a model without loading its weights, even one that cannot be run."""
    description = rj.describe(source, overrides=options.parse_overrides(override))
    device = {"device": describe_device(resolve_device(None))}
    if as_json:
        write_json(_as_report(description) | device)
        return
    write_fields(summary(description) | device)
    settings = _config_fields(description.config) if description.config else dict(_flat(description.settings))
    for fields in filter(None, (settings, _tensor_fields(description.tensors))):
        write("\n")
        write_fields(fields)


def summary(description: Description) -> dict[str, str]:
    """The files, and their size in all and by type."""
    parameters, nbytes = description.parameters, description.nbytes
    fields = {"files": ", ".join(map(str, description.files))}
    if description.reason:
        fields["cannot be run"] = description.reason
    fields["parameters"] = f"{parameters:,}"
    fields["size"] = size(nbytes) + (f", {8 * nbytes / parameters:.2f} bits a parameter" if parameters else "")
    for kind in sorted({tensor.type for tensor in description.tensors}):
        sizes = [tensor.nbytes for tensor in description.tensors if tensor.type == kind]
        fields[f"{kind} tensors"] = f"{len(sizes):,}, {size(sum(sizes))}"
    return fields


def _as_report(description: Description) -> dict[str, Any]:
    report = dataclasses.asdict(description)
    if description.config and description.config.rope_scaling:
        report["config"]["rope_scaling"]["kind"] = type(description.config.rope_scaling).__name__
    files = [str(path) for path in description.files]
    return report | {"files": files, "parameters": description.parameters, "nbytes": description.nbytes}


def _config_fields(config: rj.Config) -> dict[str, object]:
    """Those that are not at their defaults."""
    fields = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value != field.default:
            fields[field.name] = _counted(value) if isinstance(value, tuple) else value
    return fields


def _counted(items: Iterable[object]) -> str:
    return ", ".join(f"{item}" if count == 1 else f"{count} x {item}" for item, count in Counter(items).items())


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tensor_fields(tensors: Iterable[TensorInfo]) -> dict[str, str]:
    """One line for the tensors whose names differ only by a layer's or an expert's number."""
    groups: dict[str, list[TensorInfo]] = {}
    for tensor in tensors:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?=\.)", "*", tensor.name), []).append(tensor)
    return {
        name: f"{_counted(f'{each.type} {list(each.shape)}' for each in group)}, {size(sum(t.nbytes for t in group))}"
        for name, group in sorted(groups.items())
    }
