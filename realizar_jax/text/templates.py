"""Chat templates, rendered in a sandbox under the conventions of transformers."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser

from realizar_jax.errors import FileError, InputError
from realizar_jax.text.template_limits import MeteredSandbox


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Callable[[Mapping[str, Any]], str]:
    sandbox = MeteredSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    # Jinja's own tojson sorts keys and escapes HTML, which would change the prompt.
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **layout: json.dumps(
        value, ensure_ascii=ensure_ascii, **layout
    )
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
    return sandbox.metered(source)


def render_chat(source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """The prompt that the template `source` writes for `messages`."""
    if not (isinstance(messages, Sequence) and messages and all(_is_message(message) for message in messages)):
        raise InputError("a chat must be a list of one or more messages, each a dict with 'role' and 'content'")
    # Templates test for a missing key, and would print a None.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    try:
        return _compile(source)({"tools": None, "documents": None, **variables, "messages": messages})
    except jinja2.TemplateSyntaxError as error:
        raise FileError(f"the chat template is not valid Jinja at line {error.lineno}: {error.message}") from error
    except Exception as error:  # A template is a program, and can fail in any way that Python can.
        raise InputError(f"the chat template refused the messages: {' '.join(str(error).split())}") from error


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and ("content" in message or "tool_calls" in message)
