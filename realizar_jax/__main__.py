"""The process of the `realizar-jax` command, which Ctrl-C ends cleanly at any moment."""

import gc
import os
import signal

INTERRUPTED = 128 + signal.SIGINT
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Tracing makes objects by the million, and little garbage in cycles.


def start() -> None:
    # JAX's import may take a KeyboardInterrupt for a missing module, and go on.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    gc.disable()  # Modules last as long as the process, so looking for garbage among them only takes time.
    from realizar_jax.cli import main
    from realizar_jax.generation.compile_cache import use_compile_cache

    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    use_compile_cache()
    signal.signal(signal.SIGINT, usual)
    try:
        main()
    except SystemExit as ending:
        # XLA may still be at work in another thread, and would crash while Python shuts down.
        if ending.code == INTERRUPTED:
            os._exit(INTERRUPTED)
        raise


if __name__ == "__main__":
    start()
