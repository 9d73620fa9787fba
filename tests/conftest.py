import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
