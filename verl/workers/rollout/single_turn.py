"""Sampling one turn of a trajectory: the step that the episode loop repeats, and that plain RL takes once."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from verl.config import Budget
from verl.engine import Engine, Finish, Request, Sampling, derive_seed
from verl.protocol import DataProto
from verl.trajectory import Author, StopReason, Trajectory, Turn


@dataclass(frozen=True)
class TurnSettings:
    """Travels with a batch of prompts, as `meta_info["turn_settings"]`."""

    sampling: Sampling
    seed: int
    stop: tuple[str, ...]
    read: Callable[[list[int]], Turn]  # the dialect's reading of a turn's ids


async def sample_turn(engine: Engine, trajectory: Trajectory, settings: TurnSettings, budget: Budget) -> Turn:
    """Append the policy's next turn. If the episode's budget cuts it short, that ends the episode."""
    room = budget.room(trajectory.prompt_length, len(trajectory.ids))
    completion = await engine.generate(
        Request(
            ids=tuple(trajectory.ids),
            sampling=settings.sampling,
            max_tokens=min(room.tokens, budget.turn_tokens),
            seed=derive_seed(settings.seed, trajectory.group, trajectory.sample, len(trajectory.turns)),
            episode=(trajectory.group, trajectory.sample),
            stop=settings.stop,
            group=trajectory.group,
        )
    )
    trajectory.append(Author.POLICY, completion.ids, completion.log_probs)
    turn = settings.read(completion.ids[:-1] if completion.finish is Finish.END_TOKEN else completion.ids)
    trajectory.turns.append(turn)
    if turn.answer is not None:
        trajectory.stop_reason = StopReason.ANSWER
    elif completion.finish is Finish.LENGTH and len(completion.ids) == room.tokens:
        trajectory.stop_reason, trajectory.limit_key = StopReason.CONTEXT_FULL, room.key
    return turn


async def sample_single_turns(engine: Engine, prompts: DataProto, budget: Budget) -> None:
    settings = prompts.meta_info["turn_settings"]
    await asyncio.gather(*(sample_turn(engine, trajectory, settings, budget) for trajectory in prompts.trajectories))
    for trajectory in prompts.trajectories:
        trajectory.stop_reason = trajectory.stop_reason or StopReason.MAX_TURNS
