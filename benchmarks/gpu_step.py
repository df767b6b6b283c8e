"""An estimate of a step of train_grpo.sh on 8 H100s. No GPU takes part.

The native engine's real runner and scheduler serve one device's share of the batch, on a decoder that computes nothing.
Their Python is timed here, and all other times are the assumptions in `Costs`.

python benchmarks/gpu_step.py                            # a step waits for all its episodes
python benchmarks/gpu_step.py --extra 1 --steps 12       # colocate_async, with num_warmup_batches=1
"""

import argparse
import json
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from search_r1.selftest.random_models import byte_tokenizer, model_config
from search_r1.selftest.speed import ROLLOUTS, Lengths
from search_r1.selftest.stages import FULL
from verl.data.tokenizer import Tokenizer
from verl.engine import Request, Sampling
from verl.models.fast_paths import FastPaths
from verl.models.flops import forward_flops, shape_of
from verl.models.loading import random_policy
from verl.workers.rollout import model_runner
from verl.workers.rollout.decoder import _split
from verl.workers.rollout.graphs import bucket
from verl.workers.rollout.model_runner import Generation, ModelRunner
from verl.workers.rollout.paged_layout import SlotTable
from verl.workers.rollout.scheduler import Chunk, Job

DEVICES, MAX_SEQUENCES, PREFILL_TOKENS, CACHE_TOKENS = 8, 256, 8192, 900_000
USUAL, STRAGGLER, STRAGGLER_EVERY = FULL.lengths, Lengths(160, 500, 500, searches=4), 100
SAMPLING, STOPS = Sampling(1.0, top_p=0.95), ("</search>", "</answer>")
TEXT = range(32, 94)  # the byte tokenizer's letters and marks, less the bracket that ends a tag
SHAPE = shape_of(model_config("qwen2", **FULL.sizes))


class Costs:
    """For Qwen2.5-3B in bfloat16 on an H100. Times are in seconds."""

    flops = 500e12  # half of the peak
    bandwidth = 2.4e12  # 72% of the peak
    decode_kernels = 2e-3  # the small kernels of a decode step's graph, and the gaps between them
    draw = 2e-4  # choosing tokens, and this much again for every 32 sequences
    pass_on_host = 2e-4  # uploads, launching graphs, and the trip to the event loop
    prefill_launches = 20e-3  # the host's, for a pass of any size
    waking = 2.0  # gathering the weights, and capturing graphs
    collectives = 25e-3  # the part of a training pass's that no arithmetic hides
    driver = 3.0  # the part of its work that sampling does not hide


class NullDecoder:
    """Keeps the host's clock, and the time at which the device will have done all that was launched."""

    def __init__(self, *_: object) -> None:
        self.host = self._device = 0.0
        self.counts: Counter[str] = Counter()
        self._table = SlotTable(MAX_SEQUENCES, 8192, torch.device("cpu"))
        self._randomness = random.Random(0)
        self._since = 0.0

    def start_timing(self) -> None:
        self._since = time.thread_time()

    def stop_timing(self) -> None:
        seconds = time.thread_time() - self._since
        self.host += seconds
        self.counts["python_s"] += seconds

    def compute(self, chunks: Sequence[Chunk]) -> None:
        prefill, decode = _split(chunks)
        if decode:
            self._table.update([chunk.job for chunk in decode])
        self.stop_timing()
        if prefill:
            contexts = np.concatenate([len(each.slots) - np.arange(len(each.ids)) for each in prefill])
            self._launch("prefill", forward_flops(SHAPE, contexts, 0) / Costs.flops, Costs.prefill_launches)
            self.counts["prefills"] += 1
        if decode:
            keys = sum(len(each.slots) for each in decode) * 2 * SHAPE.layers * SHAPE.key_width
            reading = 2 * (SHAPE.weights - SHAPE.embedding) / Costs.bandwidth
            multiplying = 2 * SHAPE.active_weights * bucket(len(decode)) / Costs.flops
            self._launch("decode", Costs.decode_kernels + max(reading, multiplying) + 2 * keys / Costs.bandwidth)
            self.counts["decode_steps"] += 1
        self.start_timing()

    def sample(self, jobs: list[Job], *_: object) -> tuple[list[int], list[float]]:
        self.stop_timing()
        self._launch("decode", 2 * SHAPE.embedding / Costs.bandwidth + Costs.draw * (1 + len(jobs) / 32))
        self.host = self._device + Costs.pass_on_host
        drawn = self._randomness.choices(TEXT, k=len(jobs)), [0.0] * len(jobs)
        self.start_timing()
        return drawn

    def _launch(self, kind: str, device_seconds: float, host_seconds: float = 0.0) -> None:
        start = max(self.host, self._device)
        self.host += host_seconds
        self._device = max(start + device_seconds, self.host)
        self.counts[f"{kind}_s"] += self._device - start


class Rollout:
    """An episode of scripted lengths, whose searches take no time. A turn that is interrupted keeps its tokens."""

    def __init__(self, number: int, prompt: list[int]) -> None:
        self._number = number
        self._randomness = random.Random(number)
        self._lengths = STRAGGLER if number % STRAGGLER_EVERY == STRAGGLER_EVERY // 2 else USUAL
        self._turns = [self._drawn(self._lengths.turn) for _ in range(self._lengths.searches + 1)]
        self.policy_tokens = sum(self._turns)
        self.ids = list(prompt)

    @property
    def is_done(self) -> bool:
        return not self._turns

    def request(self) -> Generation:
        return Generation(Request(tuple(self.ids), SAMPLING, self._turns[0], 0, self._number, STOPS))

    def extend(self, ids: list[int]) -> None:
        self.ids += ids
        self._turns[0] -= len(ids)
        if not self._turns[0]:
            del self._turns[0]
            if self._turns:
                self.ids += self._randomness.choices(TEXT, k=self._drawn(self._lengths.observation))

    def _drawn(self, length: int) -> int:
        return self._randomness.randint(round(self._lengths.shortest * length), length)


@dataclass(eq=False)
class Group:
    first_step: int
    rollouts: list[Rollout]

    @classmethod
    def numbered(cls, number: int, step: int) -> "Group":
        prompt = random.Random(f"prompt {number}").choices(TEXT, k=USUAL.prompt)
        return cls(step, [Rollout(ROLLOUTS * number + sample, prompt) for sample in range(ROLLOUTS)])

    @property
    def is_done(self) -> bool:
        return all(each.is_done for each in self.rollouts)


def sample(groups: list[Group], needed: int, due: list[Group], overlaps: bool) -> Counter[str]:
    """From an empty cache, until `needed` groups have finished, and all that are `due`."""
    placeholder = random_policy(model_config("qwen2", vocab_size=8), tuned=True)
    sizes = CACHE_TOKENS, MAX_SEQUENCES, PREFILL_TOKENS
    with mock.patch.object(model_runner, "Decoder", return_value=(decoder := NullDecoder())):
        runner = ModelRunner(placeholder, Tokenizer(byte_tokenizer()), *sizes, FastPaths(paged=overlaps), 0)
    running = {each.request(): each for group in groups for each in group.rollouts if not each.is_done}
    arrived = list(running)
    is_enough = False
    while not is_enough:
        decoder.start_timing()
        completions = runner.step(arrived, torch.get_num_threads())
        decoder.stop_timing()
        arrived = []
        for generation, completion in completions.items():
            (rollout := running.pop(generation)).extend(completion.ids)
            if not rollout.is_done:
                arrived.append(rollout.request())
                running[arrived[-1]] = rollout
        if completions or not running:
            is_enough = sum(each.is_done for each in groups) >= needed and all(each.is_done for each in due)
    for generation, rollout in running.items():
        rollout.extend(random.Random(rollout.ids[-1]).choices(TEXT, k=len(generation.log_probs)))
    return Counter({**decoder.counts, "sampling_s": decoder.host})


def train(groups: list[Group], checkpointing: bool) -> Counter[str]:
    """A group's prompt is computed once. Passes hold 16,384 tokens with checkpointing, and 8,192 without."""
    rollouts = [each for group in groups for each in group.rollouts]
    after_prompts = [np.arange(USUAL.prompt, len(each.ids)) for each in rollouts]
    contexts = 1 + np.concatenate([*after_prompts, *[np.arange(USUAL.prompt)] * len(groups)])
    read = sum(each.policy_tokens for each in rollouts)
    forward = forward_flops(SHAPE, contexts, read, len(contexts) - read) / Costs.flops
    again = forward_flops(SHAPE, contexts, 0, len(contexts) - read) / Costs.flops if checkpointing else 0
    passes = math.ceil(len(contexts) / (16_384 if checkpointing else 8192))
    update = 3 * forward + again + passes * Costs.collectives
    tokens = DEVICES * sum(len(each.ids) for each in rollouts)
    return Counter({"old_policy_and_reference_s": 2 * forward, "update_s": update, "batch_tokens": tokens})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=int, default=512, help="a step, over all devices")
    parser.add_argument("--steps", type=int, default=1, help="the figures are means of their later half")
    parser.add_argument("--extra", type=float, default=0.0, help="the share of groups in flight beyond a batch")
    parser.add_argument("--staleness", type=int, default=8, help="a step waits for groups begun this many steps ago")
    parser.add_argument("--no-overlap", action="store_true", help="plan each pass whole, and let no prefills gather")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    given = parser.parse_args()
    needed, started = given.questions // DEVICES, 0
    groups: list[Group] = []
    steps: list[Counter[str]] = []
    for step in range(given.steps):
        while len(groups) < needed * (1 + given.extra):
            groups.append(Group.numbered(started, step))
            started += 1
        due = [each for each in groups if step - each.first_step >= given.staleness]
        figures = sample(groups, needed, due, not given.no_overlap)
        batch = [each for each in groups if each.is_done][:needed]
        groups = [each for each in groups if each not in batch]
        figures.update(train(batch, given.checkpointing))
        figures.update(waking_s=Costs.waking, driver_s=Costs.driver)
        phases = "waking_s", "sampling_s", "old_policy_and_reference_s", "update_s", "driver_s"
        figures.update(step_s=sum(figures[name] for name in phases))
        figures.update(most_staleness=step - batch[0].first_step)
        steps.append(figures)
    later = steps[len(steps) // 2 :]
    means = {name: round(sum(each[name] for each in later) / len(later), 2) for name in later[-1]}
    print(json.dumps({"is_estimate": True, **means, "each_step_s": [round(each["step_s"], 1) for each in steps]}))


if __name__ == "__main__":
    main()
