"""The `realizar-jax` command: arguments in, text out."""

from realizar_jax.cli.app import main

__all__ = ["main"]
