"""Counting GPUs without importing torch."""

import functools
import os
import subprocess


def visible_gpus() -> int:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return _installed_gpus()
    names = [name.strip() for name in chosen.split(",")]
    # An index must exist, while a UUID or a MIG instance is taken at its word.
    return sum(int(name) < _installed_gpus() if name.isdecimal() else name[:4] in ("GPU-", "MIG-") for name in names)


@functools.cache
def _installed_gpus() -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())
