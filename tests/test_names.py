import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["blocks", "edits", "families", "lora"])
def test_a_public_module_can_be_the_first_name_used(name):
    subprocess.run([sys.executable, "-c", f"import realizar_jax as rj; rj.{name}.__name__"], check=True)


def test_no_public_name_imports_an_extra():
    program = """
import sys
import realizar_jax as rj
import realizar_jax.cli.app
for name in rj.__all__:
    getattr(rj, name)
assert not sys.modules.keys() & {"torch", "transformers", "matplotlib", "pandas", "flax", "optax", "lm_eval"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
