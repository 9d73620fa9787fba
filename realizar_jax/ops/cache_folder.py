"""Where compiled code is kept between processes."""

import os
from pathlib import Path


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("REALIZAR_CACHE") or Path(home, "realizar-jax"))
