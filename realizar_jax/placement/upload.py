"""From a tensor's file bytes to a weight on a device, in the layout that suits the device."""

import contextlib
import mmap

import jax
import numpy as np

from realizar_jax.weights.formats import FORMATS, BlockFormat, Format
from realizar_jax.weights.packed import COLUMN_MULTIPLE, Weight, as_float32
from realizar_jax.weights.panels import PanelArray, pack_panels
from realizar_jax.weights.planes import PlaneArray, pack_planes

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


def takes_panels(device: jax.Device) -> bool:
    return device.platform == "cpu"


class Uploader:
    """Use one for all of a model's tensors: on the CPU they share slabs, so that small ones get huge pages too."""

    def __init__(self, device: jax.Device) -> None:
        self._device = device
        self._slab = np.empty(0, np.uint8)

    def put(self, type_name: str, shape: tuple[int, ...], raw: np.ndarray) -> Weight:
        """Vectors become float32 and matrices, also stacked ones, keep their type. `raw` is copied."""
        format = FORMATS[type_name]
        if len(shape) == 1 and isinstance(format, BlockFormat):
            return as_float32(self.put(type_name, (1, *shape), raw))[0]
        on_cpu = takes_panels(self._device)
        if isinstance(format, BlockFormat) and not on_cpu:
            return self._planes(format, shape, raw)
        if isinstance(format, BlockFormat) or (len(shape) > 1 and shape[-1] % COLUMN_MULTIPLE == 0 and on_cpu):
            return self._panels(format, shape, raw)
        values = raw.reshape(-1).view(format.dtype).reshape(shape)
        return jax.device_put(values.astype(np.float32 if len(shape) == 1 else format.dtype), self._device)

    def _panels(self, format: Format, shape: tuple[int, ...], raw: np.ndarray) -> PanelArray:
        panels = pack_panels(format, shape, raw, self._allocate_zeros)
        return PanelArray(jax.device_put(panels, self._device, may_alias=True), format.name, shape)

    def _planes(self, format: BlockFormat, shape: tuple[int, ...], raw: np.ndarray) -> PlaneArray:
        return PlaneArray(jax.device_put(pack_planes(format, shape, raw), self._device), format.name, shape)

    def _allocate_zeros(self, size: int) -> np.ndarray:
        if size > len(self._slab):
            memory = mmap.mmap(-1, max(size, _SLAB_BYTES), access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._slab = np.frombuffer(memory, np.uint8)
        taken, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return taken
