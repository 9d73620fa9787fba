import os
import subprocess
import sys
import tomllib

import pytest


def test_version(command, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    result = command("--version")
    assert (result.code, result.out) == (0, f"realizar-jax {project['version']}\n")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("run", "./absent\n\x1b[2J.gguf", "Hi"), r"absent\n\x1b[2J.gguf does not exist"),
        (("info", __file__), "GGUF"),
        (("run", "TINY", ""), "empty"),
        (("run", "TINY", "word " * 300), "context of 256"),
        (("run", "TINY", "Hi", "--temperature", -1), "temperature"),
        (("run", "TINY", "Hi", "--temperature", 0, "--top-p", 2), "top_p"),
        (("run", "TINY", "Hi", "--device", "abacus"), "abacus"),
        (("run", "TINY", "Hi", "--raw", "--system", "Be brief."), "--raw"),
        (("bench", "TINY"), "context of 256"),
        (("bench", "TINY", "--weights", "Q8_0"), "--weights"),
        (("bench", "tiny", "--weights", "Q9"), "Q9"),
        (("bench", "tiny", "--override", "a=1"), "--override"),
        (("info", "TINY", "--override", "=1"), "--override takes"),
        (("run", "TINY", "word " * 30, "--override", "max_position_embeddings=20"), "context of 20"),
        (("bench", "TINY", "--override", "max_position_embeddings=20"), "context of 20"),
        (("chat", "TINY", "--override", "model_type=mamba"), "mamba"),
        (("convert", "TINY", "m.gguf", "--rule", "Q8_0"), "--rule takes"),
    ],
)
def test_an_error_is_one_line(command, tiny, args, cause):
    result = command(*(tiny.folder if arg == "TINY" else arg for arg in args))
    assert (result.code, result.out) == (1, "")
    (line,) = result.err.splitlines()
    assert line.startswith("error: ")
    assert cause in line


def test_a_closed_pipe_is_quiet(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        args = [sys.executable, "-m", "realizar_jax", "run", tiny.folder, "Hi", "--device", "cpu"]
        result = subprocess.run(args, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize("module", ["jax", "llvmlite"])
def test_ctrl_c_while_a_module_loads_ends_the_command(tiny, module):
    script = f"""
import signal, sys
from realizar_jax.__main__ import start
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(signal.SIGINT))
start()
"""
    args = [sys.executable, "-c", script, "run", tiny.folder, "Hi", "--device", "cpu"]
    result = subprocess.run(args, capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (130, "", "")
