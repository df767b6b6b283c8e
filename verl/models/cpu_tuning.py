"""Two things that torch leaves undone on a CPU: reusing freed memory, and laying out weights that will not change."""

import ctypes
import math
import mmap
import platform
from pathlib import Path

import torch
from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_GROWTH = 1.2


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and pays a fault for every page of the next one."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.malloc_trim(0)  # what earlier work in this process left behind is of no use to the next


def zeros_off_the_heap(like: Tensor, *shape: int) -> Tensor:
    """For a large CPU tensor that is made seldom. Its pages return to the kernel with it, and leave no hole."""
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


class HeapTrimmer:
    """Each new batch shape leaves holes in a heap that is never handed back. Call it between steps."""

    def __init__(self) -> None:
        self._usual: int | None = None

    def __call__(self) -> None:
        if platform.libc_ver()[0] != "glibc":
            return
        resident = int(Path("/proc/self/statm").read_text().split()[1])
        self._usual = self._usual or resident
        if resident > _MOST_GROWTH * self._usual:
            ctypes.CDLL(None).malloc_trim(0)
            self._usual = None  # what the next step needs is the new measure


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    if (
        device.type != "cpu"
        or platform.machine() not in ("x86_64", "AMD64")
        or not torch.backends.mkldnn.is_available()
    ):
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PrepackedLinear(nn.Module):
    """A frozen linear layer in oneDNN's own layout, which spares it rearranging the weights at every decoded token."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)
        torch._dynamo.mark_static(self._weight)
        self._bias = None if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        linear = torch.ops.search_r1.prepacked_linear if torch.compiler.is_compiling() else _linear
        outputs: Tensor = linear(inputs.to(self._weight.dtype), self._weight, self._bias)
        return outputs


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


# The compiler takes oneDNN's operator only with constant weights. Under a name of ours, it just calls it.
_library = torch.library.Library("search_r1", "FRAGMENT")
_library.define("prepacked_linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("prepacked_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake(
    "search_r1::prepacked_linear", lambda inputs, weight, _: inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
)
