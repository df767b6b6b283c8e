import json
import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmarks_tiny_twin_runs_every_phase():
    command = [
        sys.executable,
        Path(__file__).parents[2] / "benchmarks" / "gpu.py",
        "--tiny",
        "actor_rollout_ref.model.dtype=float32",
    ]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert figures["tokens"] == 2 * 5 * (16 + 3 * 8 + 2 * 50)
    assert figures["sampler_gap"] < 1e-4
    for phase in ("sampling", "reference", "training"):
        assert 0 < figures[phase]["mfu"] < 1 and figures[phase]["tokens_per_s"] > 0
