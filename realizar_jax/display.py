"""Tables, plots and DataFrames for notebooks and reports. Whatever text they are given stays text."""

import base64
import functools
import html
import importlib
import io
import numbers
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from realizar_jax.errors import UnsupportedError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Row = Mapping[str, object]

# Control characters, those that reorder or break a line, and the surrogates that stand for bad bytes in a path.
_UNSEEN = (range(0x20), range(0x7F, 0xA0), range(0x2028, 0x202F), range(0x2066, 0x206A), range(0xD800, 0xE000))
ESCAPES = {code: repr(chr(code))[1:-1] for codes in _UNSEEN for code in codes}
_WIDEST_NAME = 64


def import_extra(module: str, extra: str) -> ModuleType:
    """A module that comes with one of this package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"this needs {module}: pip install 'realizar-jax[{extra}]' ({error})") from error


def as_text(value: object) -> str:
    """A value on one line: a float to four digits, None as nothing, and control characters as escapes."""
    if value is None:
        return ""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, numbers.Integral) else f"{value:.4g}"
    return str(value).translate(ESCAPES)


def as_html(value: object) -> str:
    # A notebook would typeset what lies between two dollar signs, unless an element parts them.
    return html.escape(as_text(value)).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def table(rows: Iterable[Row], caption: str | None = None) -> str:
    """An HTML table with a column for each key."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    head = "".join(_cell("th", name, next(row[name] for row in rows if name in row)) for name in columns)
    return _table([head, *("".join(_cell("td", row.get(name)) for name in columns) for row in rows)], caption)


def fields_table(fields: Row, caption: str | None = None) -> str:
    """An HTML table with a line for each name and its value."""
    return _table((_cell("th", name) + _cell("td", as_text(value)) for name, value in fields.items()), caption)


def fields_text(fields: Row) -> str:
    """The same as plain text."""
    width = min(max(map(len, fields)), _WIDEST_NAME)
    return "\n".join(f"{name:{width}}  {value}".translate(ESCAPES) for name, value in fields.items())


def folded(summary: str, content: str) -> str:
    """HTML `content` that opens with a click on the text `summary`."""
    return f"<details><summary>{as_html(summary)}</summary>{content}</details>"


def size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"


def format_kernels(kernels: Mapping[str, str]) -> str:
    """Each kernel with the operations that it serves, as in `avx2 (Q4_K, Q6_K); reference (attention)`."""
    served: dict[str, list[str]] = {}
    for operation, kernel in kernels.items():
        served.setdefault(kernel, []).append(operation)
    return "; ".join(f"{kernel} ({', '.join(operations)})" for kernel, operations in served.items())


def new_figure(width: float, height: float) -> "Figure":
    """A matplotlib figure of this size in inches. A notebook shows it, though pyplot knows nothing of it."""
    figure = import_extra("matplotlib.figure", "study").Figure((width, height), layout="constrained")
    figure._repr_png_ = functools.partial(_png, figure)
    return figure


def figure_html(figure: "Figure", description: str) -> str:
    """The figure as an image that needs no other file."""
    source = "data:image/png;base64," + base64.b64encode(_png(figure)).decode()
    return f'<img src="{source}" alt="{html.escape(as_text(description))}" style="max-width:100%">'


def plot_if_possible(plot: Callable[[], "Figure"], description: str) -> str:
    """A notebook still shows the tables when matplotlib is missing."""
    try:
        return figure_html(plot(), description)
    except UnsupportedError as error:
        return f"<p>No plots: {as_html(error)}</p>"


def data_frame(rows: Iterable[Row] | Mapping[str, Any], index: str | None = None) -> Any:
    """A pandas DataFrame of rows, or of a mapping of columns."""
    frame = import_extra("pandas", "study").DataFrame(rows)
    return frame if index is None else frame.set_index(index)


def _png(figure: "Figure") -> bytes:
    figure.savefig(image := io.BytesIO(), format="png", dpi=100, facecolor="white", metadata={"Software": None})
    return image.getvalue()


def _cell(tag: str, value: object, aligned_as: object = None) -> str:
    side = "right" if isinstance(value if aligned_as is None else aligned_as, numbers.Real) else "left"
    return f'<{tag} style="text-align:{side}">{as_html(value)}</{tag}>'


def _table(lines: Iterable[str], caption: str | None) -> str:
    title = f"<caption>{as_html(caption)}</caption>" if caption else ""
    return f"<table>{title}{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
