"""Timing the phases of a GRPO step. The model samples every policy token, and only the lengths are scripted."""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch

from verl.config import Config
from verl.engine import Engine, Request, Sampling
from verl.episodes.question import Question
from verl.episodes.segment import Author
from verl.episodes.trajectory import Episode
from verl.models.flops import shape_of
from verl.protocol import DataProto
from verl.trainer.ppo.metrics import StepState
from verl.trainer.ppo.updates import Updater
from verl.workers.actor_rollout import LocalActorRollout

ROLLOUTS = 5
SEARCHES = 2
_TIMED_TOKENS = 24


class Lengths(NamedTuple):
    """In tokens. Each turn and observation is drawn between `shortest` times its length and all of it."""

    prompt: int
    turn: int
    observation: int
    searches: int = SEARCHES
    shortest: float = 1.0

    @property
    def episode(self) -> int:
        return self.prompt + self.turn + self.searches * (self.turn + self.observation)


def training_sampling(config: Config) -> Sampling:
    rollout = config.actor_rollout_ref.rollout
    return Sampling(rollout.temperature, rollout.top_p, rollout.top_k)


async def scripted_episode(
    engine: Engine, trajectory: Episode, lengths: Lengths, vocabulary: int, sampling: Sampling
) -> None:
    """The observations are random ids."""
    episode = (trajectory.group, trajectory.sample)
    randomness = random.Random(str(episode))
    # How many requests a turn takes depends on the model, and must not change the lengths that are drawn after it.
    seeds = random.Random(f"seeds of {episode}")

    def drawn(length: int) -> int:
        return randomness.randint(round(lengths.shortest * length), length)

    for turn in range(lengths.searches + 1):
        if turn:
            trajectory.segment.append(Author.TOOL, randomness.choices(range(vocabulary), k=drawn(lengths.observation)))
        end = len(trajectory.segment.ids) + drawn(lengths.turn)
        while left := end - len(trajectory.segment.ids):  # an end token does not shorten the turn
            request = Request(tuple(trajectory.segment.ids), sampling, left, seeds.getrandbits(32), episode)
            completion = await engine.generate(request)
            trajectory.segment.append(Author.POLICY, completion.ids, completion.log_probs)


def time_step(config: Config, actor_rollout: LocalActorRollout, lengths: Lengths, number: int) -> dict[str, float]:
    """Seconds, tokens and FLOPs. A GPU's peak memory counts from the end of sampling, whose cache takes a share."""
    workers = actor_rollout.workers
    actor = workers.learners["actor"].model
    vocabulary = actor.module.config.vocab_size
    data = DataProto([])
    for group in range(config.data.train_batch_size):
        prompt = random.Random(f"{number} {group}").choices(range(vocabulary), k=lengths.prompt)
        for sample in range(ROLLOUTS):
            data.trajectories.append(Episode(Question("q", "?", ("a",), "nq"), group, sample, reward=sample % 2))
            data.trajectories[-1].segment.append(Author.PROMPT, prompt)
    metrics: dict[str, float] = {}

    @contextmanager
    def timing(phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        _wait_for(workers.device)
        metrics[f"{phase}_seconds"] = time.perf_counter() - start

    async def sample_all(engine: Engine) -> None:
        sampling = training_sampling(config)
        await asyncio.gather(*(scripted_episode(engine, each, lengths, vocabulary, sampling) for each in data.episodes))

    updater = Updater(config, workers.budget, workers, total_steps=number)
    step_state = StepState(number, number)
    with timing("sampling"), actor_rollout.sampling() as engine:
        asyncio.run(sample_all(engine))
    if workers.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with timing("reference"):
        updater.compute_advantages(data, step_state)
    before = actor.forward_flops
    with timing("training"):
        updater.update_actor(data, step_state)
    return metrics | {
        "step_seconds": sum(metrics.values()),
        "tokens": sum(len(each.segment.ids) for each in data.episodes),
        "sampled_tokens": sum(len(each.segment.log_probs) for each in data.episodes),
        "training_flops": 3 * (actor.forward_flops - before),
        "sampler_gap": step_state.metrics["actor/sampler_gap"],
    }


def time_decoding(
    actor_rollout: LocalActorRollout, sampling: Sampling, sequences: int, context: int
) -> dict[str, float]:
    """A step must read the weights and every key and value once. Its time at the device's copy rate is the limit."""
    workers = actor_rollout.workers
    config = workers.learners["actor"].model.module.config
    shape = shape_of(config)
    values = shape.weights + sequences * context * 2 * shape.layers * shape.key_width
    least_seconds = values * workers.dtype.itemsize / _bandwidth(workers.device)
    prompts = [random.Random(number).choices(range(config.vocab_size), k=context) for number in range(sequences)]
    times: list[list[float]] = [[] for _ in prompts]

    async def decode(engine: Engine) -> None:
        def request(number: int, tokens: int) -> Request:
            own = times[number] = []
            return Request(
                prompts[number], sampling, tokens, number, number, (), lambda _: own.append(time.perf_counter())
            )

        for tokens in (1, _TIMED_TOKENS):  # the first round fills the cache
            await asyncio.gather(*(engine.generate(request(number, tokens)) for number in range(sequences)))

    with actor_rollout.sampling() as engine:
        asyncio.run(decode(engine))
    seconds = statistics.median(later - earlier for own in times for earlier, later in pairwise(own))
    return {"decode_tokens_per_second": sequences / seconds, "decode_share_of_bandwidth": least_seconds / seconds}


def _bandwidth(device: torch.device) -> float:
    source = torch.ones(2**28, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    times = []
    for _ in range(8):
        _wait_for(device)
        start = time.perf_counter()
        target.copy_(source)
        _wait_for(device)
        times.append(time.perf_counter() - start)
    return 2 * source.nbytes / min(times)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
