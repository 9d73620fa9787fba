import jax
import pytest

import realizar_jax as rj


@pytest.fixture(scope="session")
def tiny(twins):
    """A tiny model in exact precision, with a context of 256, and its transformers twin."""
    return twins("llama")


@pytest.fixture(scope="session")
def model(tiny):
    return tiny[0]


@pytest.fixture(scope="session")
def tokenizer(smollm2):
    return rj.load_tokenizer(smollm2)


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
