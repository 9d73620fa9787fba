import jax
import pytest

import realizar_jax as rj
from tests.tiny_models import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny model in exact precision, with a context of 256, and its transformers twin."""
    folder = tmp_path_factory.mktemp("tiny")
    reference = save_tiny(folder, "llama")
    return rj.load(folder, precision="exact"), reference


@pytest.fixture(scope="session")
def model(tiny):
    return tiny[0]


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
