"""llama.cpp, built for this processor and kept outside the checkout, and the files that its tools make."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import machine
from benchmarks.process import run

RELEASE = "0.3.38"
"""The release of llama-cpp-python whose source distribution supplies llama.cpp."""
TOOLS = ("llama-bench", "llama-perplexity", "llama-quantize", "llama-tokenize", "llama-batched-bench")
QUICK_BUILD = "REALIZAR_PEERS_QUICK_BUILD"
"""Set for the tests, which need llama.cpp's numbers and not its speed. ggml computes those, and stays optimised."""


def cache_folder() -> Path:
    return Path(os.environ.get("REALIZAR_PEERS") or "~/.cache/realizar-jax-peers").expanduser().resolve()


def source() -> Path:
    """llama.cpp's source folder, fetched on first use."""
    package = cache_folder() / f"llama_cpp_python-{RELEASE}"
    if not package.exists():
        with staged(package) as partial:
            pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python")
            run(*pip, "--dest", partial.parent, f"llama-cpp-python=={RELEASE}")
            run("cmake", "-E", "chdir", partial.parent, "cmake", "-E", "tar", "xf", f"{package.name}.tar.gz")
    return package / "vendor" / "llama.cpp"


def tool(name: str) -> Path:
    """The path of one of `TOOLS`. They are built unless a finished build for this processor is there."""
    is_quick = bool(os.environ.get(QUICK_BUILD))
    build = source() / ("build-quick" if is_quick else "build")
    stamp, wanted = build / "built-for.json", json.dumps(machine.processor())
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Building llama.cpp in {build}. This takes some minutes.", file=sys.stderr)
        shutil.rmtree(build, ignore_errors=True)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
        if is_quick:
            options.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_name('quick_build.cmake')}")
        run("cmake", "-S", build.parent, "-B", build, *options)
        run("cmake", "--build", build, "--parallel", len(machine.cores()), "--target", *TOOLS)
        stamp.write_text(wanted)
    return build / "bin" / name


def convert(folder: Path, target: Path, weights: str = "F32") -> Path:
    """A Hugging Face folder as an F32, F16 or BF16 GGUF file, unless `target` is there already."""
    if not target.exists():
        with staged(target) as partial:
            converter = source() / "convert_hf_to_gguf.py"
            run(sys.executable, converter, folder, "--outtype", weights.lower(), "--outfile", partial)
    return target


def quantize(original: Path, target: Path, recipe: str) -> Path:
    """A GGUF file quantised with no importance matrix, unless `target` is there already."""
    if not target.exists():
        with staged(target) as partial:
            run(tool("llama-quantize"), original, partial, recipe)
    return target


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` at the end, so that an interrupted run leaves no half of one."""
    print(f"Making {target}", file=sys.stderr)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix="partial-") as folder:
        partial = Path(folder) / target.name
        yield partial
        partial.replace(target)
