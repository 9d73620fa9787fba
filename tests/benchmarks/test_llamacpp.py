import pytest

from benchmarks import llamacpp, machine


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Stands in for cmake, and lists what was in the build folder at the start of each build."""
    found = []

    def cmake(*words):
        build = tmp_path / "build"
        if "--build" in words:
            (build / "objects").touch()
        else:
            build.mkdir(exist_ok=True)
            found.append(list(build.iterdir()))

    monkeypatch.setattr(llamacpp, "source", lambda: tmp_path)
    monkeypatch.setattr(llamacpp, "run", cmake)
    monkeypatch.setattr(machine, "cores", lambda: [0])
    monkeypatch.setattr(machine, "processor", lambda: {"flags": "avx2 avx512f"})
    return found


def test_a_build_is_kept_until_the_processor_changes(builds, monkeypatch):
    llamacpp.tool("llama-bench")
    llamacpp.tool("llama-quantize")
    assert builds == [[]]
    monkeypatch.setattr(machine, "processor", lambda: {"flags": "avx2"})
    llamacpp.tool("llama-bench")
    assert builds == [[], []]


def test_an_interrupted_build_starts_again(builds, monkeypatch):
    cmake = llamacpp.run

    def interrupted(*words):
        cmake(*words)
        if "--build" in words:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llamacpp, "run", interrupted)
        llamacpp.tool("llama-bench")
    llamacpp.tool("llama-bench")
    assert builds == [[], []]


def test_an_interrupted_file_is_not_kept(tmp_path):
    with pytest.raises(KeyboardInterrupt), llamacpp.staged(tmp_path / "model.gguf") as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
