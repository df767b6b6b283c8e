"""Sample and train one 10-search trajectory with Qwen's vocabulary, and print its size and memory as JSON.

PYTHONPATH=tests python -m support.long_trajectory 30720
"""

import asyncio
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from search_r1.builder import build_agent
from search_r1.selftest.random_models import save_random_model
from search_r1.selftest.speed import Lengths, scripted_episode
from verl.engine import Sampling
from verl.episodes.question import Question
from verl.episodes.segment import Author
from verl.episodes.trajectory import Episode
from verl.preflight.inputs import RunInputs
from verl.protocol import DataProto
from verl.trainer.ppo.metrics import StepState
from verl.trainer.ppo.updates import Updater
from verl.workers.rollout.model_runner import ModelRunner

from support.runs import A, configure

QWEN_VOCABULARY = 151_936
SEARCHES = 10
SMALLEST_COUNTED = 2**16  # bytes


class Tensors(TorchDispatchMode):
    """The largest tensor, and the most bytes alive at once. Resident memory varies twofold with the heap's holes."""

    def __init__(self):
        super().__init__()
        self.largest_bytes, self.peak_bytes, self._alive = 0, 0, WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self._count(tensor)
        return result

    def _count(self, tensor):
        size = tensor.nbytes if tensor.is_mkldnn else tensor.untyped_storage().nbytes()
        self.largest_bytes = max(self.largest_bytes, size)
        if size >= SMALLEST_COUNTED and not tensor.is_mkldnn:
            self._alive.add(tensor.untyped_storage())
            self.peak_bytes = max(self.peak_bytes, sum(each.nbytes() for each in self._alive))


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(tokens):
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(
            folder, model_type="qwen2", vocab_size=QWEN_VOCABULARY, hidden_size=64, intermediate_size=256, head_dim=16
        )
        settings = [
            "--config-name=response_30720",
            f"{A}.model.path={folder}",
            f"{A}.model.dtype=float32",
            "trainer.device=cpu",
        ]
        config = configure(folder, *settings, "algorithm.adv_estimator=grpo", f"{A}.actor.use_kl_loss=true")
        agent = build_agent(RunInputs(config, [], [], None), learn=True)
    Path("/proc/self/clear_refs").write_text("5")  # the peak counts from here, with the weights loaded
    with_weights, start = memory("VmRSS"), time.perf_counter()

    turn_tokens, observation_tokens = tokens * 2 // 3 // (SEARCHES + 1), tokens * 3 // 10 // SEARCHES
    trajectory = Episode(Question("q", "?", ("a",), "nq"), 0, reward=1.0)
    trajectory.segment.append(
        Author.PROMPT, range(tokens - (SEARCHES + 1) * turn_tokens - SEARCHES * observation_tokens)
    )
    data, step_state, learning = (
        DataProto([trajectory]),
        StepState(1, 0),
        Updater(config, agent.budget, agent.workers, 1),
    )
    tensors, forward = Tensors(), ModelRunner._forward

    def watched_forward(runner):
        with tensors:  # a mode holds only on the thread that enters it
            forward(runner)

    ModelRunner._forward = watched_forward
    with tensors:
        agent.actor_rollout.send_weights()
    with agent.actor_rollout.sampling() as engine:
        lengths = Lengths(0, turn_tokens, observation_tokens, SEARCHES)
        asyncio.run(scripted_episode(engine, trajectory, lengths, QWEN_VOCABULARY, Sampling(1.0)))
    with tensors:
        learning.compute_advantages(data, step_state)
        learning.update_actor(data, step_state)
    figures = {
        "tokens": len(trajectory.segment.ids),
        "policy_tokens": len(trajectory.segment.log_probs),
        "peak_bytes": memory("VmHWM"),
        "bytes_above_weights": memory("VmHWM") - with_weights,
        "largest_tensor_bytes": tensors.largest_bytes,
        "peak_tensor_bytes": tensors.peak_bytes,
        "seconds": round(time.perf_counter() - start),
    }
    print(json.dumps(figures | step_state.metrics))


if __name__ == "__main__":
    main(int(sys.argv[1]))
