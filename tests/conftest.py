import functools
import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tests.no_card  # noqa: F401

TESTS = Path(__file__).parent
MOSTLY_COMPILING = ("cli", "generation", "integrations", "loading", "model", "ops/cpu", "placement", "study")
"""Folders whose programs are tiny, so that LLVM takes far longer to optimise them than they take to run."""

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Through the environment, before JAX and torch are imported, so that workers and other children have it too."""
    if hasattr(config, "cache"):
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("xla")))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's idle threads would spin on another worker's core.
    gc.set_threshold(100_000)  # Tracing makes objects by the million, and little garbage in cycles.


def pytest_collection_finish():
    import realizar_jax.loading.hub  # noqa: F401  It mends the hub's timeout, for the tests' own downloads too.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Real models, child processes and the tests that ask for it are compiled as a user's programs are."""
    import jax

    from realizar_jax.generation import programs

    is_quick = (
        any(item.path.is_relative_to(TESTS / folder) for folder in MOSTLY_COMPILING)
        and not {"optimised", "llamacpp"} & {mark.name for mark in item.iter_markers()}
        and "smollm2" not in item.fixturenames
        and os.environ.get("JAX_PLATFORMS") == "cpu"
    )
    if is_quick != jax.config.values["jax_disable_most_optimizations"]:
        jax.config.update("jax_disable_most_optimizations", is_quick)
        # Only the cache on disk tells the two kinds of program apart.
        jax.clear_caches()
        programs._slot.cache_clear()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public tokenizer cases, chat templates and evaluation text."""
    folder = os.environ.get("REALIZAR_TEST_DATA")
    if not folder:
        pytest.skip("REALIZAR_TEST_DATA does not name the folder of outside test data")
    return Path(folder)


@pytest.fixture(scope="session")
def twins(tmp_path_factory):
    """Gives one of `tiny_models.VARIANTS` in exact precision, and the same in transformers."""
    import realizar_jax as rj
    from tests.tiny_models import save_tiny

    @functools.cache
    def make(variant, **options):
        reference = save_tiny(folder := tmp_path_factory.mktemp("twins"), variant, **options)
        return rj.load(folder, precision="exact"), reference

    return make


@pytest.fixture(scope="session")
def smollm2():
    """The folder of HuggingFaceTB/SmolLM2-135M-Instruct, fetched once."""
    from benchmarks.model_files import smollm2_folder

    return smollm2_folder()
