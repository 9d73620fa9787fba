"""Keeps JAX on the CPU where there is no NVIDIA card. The Makefile also installs this as .venv's `sitecustomize`.

With no driver, the CUDA plugin of the `test` extra crashes in its version check, in the CUPTI that torch brings.
"""

import os

if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):  # The second is WSL's.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
