import pytest

import realizar_jax as rj
from realizar_jax.loading import progress


@pytest.mark.parametrize(("terminal", "long", "shown"), [("1", True, True), ("1", False, False), ("", True, False)])
def test_only_long_loads_draw_a_bar_and_only_in_a_terminal(edited_gguf, monkeypatch, capsys, terminal, long, shown):
    path = edited_gguf()
    monkeypatch.delenv("TTY_COMPATIBLE", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", terminal)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0 if long else float("inf"))
    rj.load(path)
    out, err = capsys.readouterr()
    assert out == ""
    assert "Loading weights" in err if shown else err == ""
