"""How much arithmetic a model takes, and how fast this machine does it."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def parameter_count(model_config: Any) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in AutoModelForCausalLM.from_config(model_config).parameters())


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.5) -> float:
    """FLOPs a second of the fastest of several large products."""
    size = 8192 if device.type == "cuda" else 2048
    left, right = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
    result = left @ right
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        torch.mm(left, right, out=result)[0, 0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
