"""Tokens that older weights sampled: in the engine, in the loss and in saved episodes."""

import asyncio
import copy
import json

import pytest
import torch

from search_r1.builder import build_agent
from verl.engine import Request, Sampling
from verl.episodes.question import Question
from verl.episodes.saved_form import episode_from_json, episode_to_json
from verl.episodes.segment import Author
from verl.episodes.trajectory import Episode
from verl.errors import WorkerFailure
from verl.models.token_models import Row
from verl.preflight.inputs import RunInputs
from verl.protocol import DataProto
from verl.trainer.ppo.metrics import StepState
from verl.trainer.ppo.updates import Updater
from verl.workers.rollout.relay import Relay

from support import ranks
from support.delays import COLOCATED, trained_episodes
from support.engines import make_engine
from support.gradients import assert_same_gradient, gradient_of
from support.runs import A, configure, read_rows

KEEP_LAST = [f"agent.context.{each}" for each in ("policy=keep_last", "marker=gone", "turn_tokens=8")]


def test_interruptions_change_no_token_and_no_stop(tiny_model):
    engine, relay = make_engine(tiny_model, max_sequences=2), Relay(interruptible=True)
    (free,) = asyncio.run(asyncio.wait_for(_all(engine, [Request((1, 2), Sampling(1.0, top_k=3), 30, 0, 0)]), 60))
    stop = engine._tokenizer.decode(free.ids[10:14])
    requests = [Request((1, 2), Sampling(1.0, top_k=3), 30, seed, seed, (stop,)) for seed in range(4)]

    async def interrupted():
        turns = asyncio.create_task(_all(relay, requests))
        while not turns.done():
            computed = engine.runner.computed_tokens
            await relay.resume(engine)
            while engine.runner.computed_tokens == computed and not turns.done():
                await asyncio.sleep(0)
            await relay.pause()
        return turns.result()

    expected, engine = asyncio.run(_all(engine, requests)), make_engine(tiny_model, max_sequences=2)
    actual = asyncio.run(interrupted())
    assert [(each.ids, each.finish) for each in actual] == [(each.ids, each.finish) for each in expected]
    assert len(expected[0].ids) <= 14 and actual[0].resumed
    for one, other in zip(actual, expected, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-4)


async def _all(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


def stale_batch(actor, fresh_error=0.0):
    """Each turn has four tokens of version 3, at other probabilities, and then two of version 5."""
    episodes, offsets = [], torch.tensor([-2.0, -0.3, 0.4, 1.0, fresh_error, fresh_error])
    for sample in range(2):
        ids = [1, 2, *range(10 + sample, 16 + sample)]
        present = actor([Row(ids, range(2, 8))])["log_probs"].detach()
        episodes.append(episode := Episode(Question("q", "?", ("a",), "nq"), 0, sample, reward=float(sample)))
        episode.segment.append(Author.PROMPT, ids[:2])
        episode.segment.append(Author.POLICY, ids[2:], (present + offsets).tolist(), 3, ((4, 5),))
    return DataProto(episodes, {"version": 5}), (-offsets).exp().clamp(max=2)


@pytest.mark.parametrize("epochs", [1, 2])
def test_stale_tokens_are_weighed_and_the_gap_is_over_the_others(tiny_model, epochs):
    own = "algorithm.adv_estimator=grpo", f"{A}.rollout.n_agent=2", "algorithm.kl_ctrl.kl_coef=0"
    config = configure(
        tiny_model, *own, f"{A}.actor.entropy_coeff=0", f"{A}.actor.optim.lr=0", f"{A}.actor.ppo_epochs={epochs}"
    )
    agent = build_agent(RunInputs(config, [], [], None), learn=True)
    updater, actor = (
        Updater(config, agent.budget, agent.workers, 1),
        copy.deepcopy(agent.workers.learners["actor"].model),
    )

    def step(data):
        updater.compute_advantages(data, step_state := StepState(1, 0))
        updater.update_actor(data, step_state)
        return step_state.metrics

    data, weights = stale_batch(actor, 0.004)
    ranks.keep_gradients(agent.workers)
    metrics, gradient = step(data), ranks.kept_gradients(agent.workers)[0]
    for episode, advantages in zip(data.episodes, data.per_token["advantages"], strict=True):
        log_probs = actor([Row(episode.segment.ids, range(2, 8))])["log_probs"]
        (-(weights * advantages * log_probs).sum() / 12).backward()
    assert_same_gradient(gradient, gradient_of(actor.module))
    assert (metrics["actor/sampler_gap"], metrics["actor/fresh_share"]) == pytest.approx((0.004, 1 / 3), rel=0.01)
    with pytest.raises(WorkerFailure, match=r"0\.02 from the trainer's"):
        step(stale_batch(actor, 0.02)[0])
    saved = episode_from_json(json.loads(json.dumps(episode_to_json(data.episodes[0]))))
    assert saved.spans == data.episodes[0].spans and saved.versions == [3, 3, 3, 3, 5, 5]


@pytest.mark.parametrize(
    ("algorithm", "more"),
    [
        ("branching", [f"{A}.model.lora_rank=4", f"{A}.actor.optim.lr=1e-2"]),
        (
            "grpo",
            [*KEEP_LAST, "data.max_prompt_length=48", "retriever.topk=2", "max_turns=4", f"{A}.rollout.temperature=2"],
        ),
    ],
)
def test_the_sampler_follows_the_learner_with_branches_adapters_and_rewritten_contexts(run, uneven, algorithm, more):
    folder = run(COLOCATED, *more, algorithm=algorithm, steps=6)
    rows, episodes = read_rows(folder / "metrics.jsonl"), [each for step in trained_episodes(folder) for each in step]
    gaps = [row["actor/sampler_gap"] for row in rows[1:] if "actor/sampler_gap" in row]
    assert gaps and max(gaps) < 1e-4 and any(row["async/staleness_max"] for row in rows)
    assert any(each.branches or each.segments[1:] for each in episodes)
