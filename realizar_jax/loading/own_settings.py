"""The one key that our GGUF and APR files add: keys of config.json that the format has no place for."""

from typing import Any

from realizar_jax.loading.families.family import Settings
from realizar_jax.loading.fields import Fields

OWN_KEY = "realizar_jax"
VERSION = 1


def write_own(settings: Settings, **others: Any) -> dict[str, Any]:
    return {"version": VERSION, "settings": settings, **others}


def read_own(value: Any, origin: str) -> dict[str, Settings]:
    own = Fields({OWN_KEY: value}, origin).section(OWN_KEY)
    if own.size("version") != VERSION:
        raise own.unsupported("version", VERSION)
    return {part: own.section(part).own() for part in ("settings", "notes")}
