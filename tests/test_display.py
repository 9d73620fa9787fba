import html.parser
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import realizar_jax as rj
from realizar_jax import display

MARKUP = "</td><script>alert('\"&lt;')</script>$\\frac{$"


class Page(html.parser.HTMLParser):
    """The tags and the text that a browser would find."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(source)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@given(st.text(st.characters(categories="LNPS"), min_size=1))
@example(MARKUP)
def test_tables_keep_text_as_text(text):
    for source in (display.table([{text: text}], text), display.fields_table({text: text}, text)):
        page = Page(display.folded(text, source))
        assert page.text == 4 * text
        assert page.tags <= {"details", "summary", "table", "caption", "tr", "th", "td", "span"}


def test_values_are_short_and_printable():
    values = (np.float32(1 / 3), np.int64(12345), float("nan"), None, True, "a\n\x1b\u202e\udc80")
    assert list(map(display.as_text, values)) == ["0.3333", "12,345", "nan", "", "True", r"a\n\x1b\u202e\udc80"]


def test_a_figures_description_stays_text():
    figure = display.new_figure(2, 1)
    page = Page(display.figure_html(figure, MARKUP))
    assert (page.tags, dict(page.attributes)["alt"]) == ({"img"}, MARKUP)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(rj.UnsupportedError, match=r"pandas: pip install 'realizar-jax\[study\]'"):
        display.data_frame([])
