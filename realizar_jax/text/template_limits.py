"""Jinja's sandbox, with a limit on the work of each rendering."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context

MAX_SOURCE = 1 << 18
MAX_STEPS = 2_000_000
"""Turns of loops, calls, and values that are assigned, joined or written."""
MAX_CHARACTERS = 1 << 27
"""In all of those values together. An item of a list counts as one."""
MAX_INTEGER_BITS = 4096

_METER = "<meter>"  # No template can spell this name.


@dataclass
class _Meter:
    steps: int = 0
    characters: int = 0

    def charge(self, steps: int, characters: int = 0) -> None:
        self.steps += steps
        self.characters += characters
        if self.steps > MAX_STEPS or self.characters > MAX_CHARACTERS:
            raise jinja2.TemplateError(f"it passed the limit of {MAX_STEPS:,} steps or {MAX_CHARACTERS:,} characters")


class MeteredSandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def metered(self, source: str) -> Callable[[Mapping[str, Any]], str]:
        """Compile `source` into a function from its variables to its text."""
        if len(source) > MAX_SOURCE:
            raise jinja2.TemplateError(f"its source is over the limit of {MAX_SOURCE:,} characters")
        self.globals.pop("lipsum", None)  # It writes any amount of filler in one call.
        self.filters.update(_charge_value=_charge_value, _charge_loop=_charge_loop)
        tree = self.parse(source)
        for node in list(tree.find_all(nodes.Node)):
            if isinstance(node, nodes.Output | nodes.Concat):
                node.nodes = [_filtered(part, "_charge_value") for part in node.nodes]
            elif isinstance(node, nodes.Assign):
                node.node = _filtered(node.node, "_charge_value")
            elif isinstance(node, nodes.For):
                node.iter = _filtered(node.iter, "_charge_loop")
        tree.set_environment(self)
        template = self.from_string(tree)
        return lambda variables: template.render({**variables, _METER: _Meter()})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context[_METER].charge(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Charges for the result before making it."""
        if operator == "+":
            context[_METER].charge(1, _size(left) + _size(right))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise jinja2.TemplateError(f"it passed the limit of {MAX_INTEGER_BITS} bits for an integer")
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            context[_METER].charge(1, max(count, 0) * _size(repeated))
        return super().call_binop(context, operator, left, right)


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


@jinja2.pass_context
def _charge_value(context: Context, value: Any) -> Any:
    context[_METER].charge(1, _size(value))
    return value


@jinja2.pass_context
def _charge_loop(context: Context, values: Any) -> Any:
    for value in values:
        context[_METER].charge(1)
        yield value
