"""Sampling one turn of a trajectory: the step that the episode loop repeats, and that plain RL takes once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from verl.concurrency import together
from verl.config import Budget
from verl.config.budget import Limit
from verl.engine import GREEDY, Engine, EpisodeKey, Finish, Paced, Request, Sampling, derive_seed
from verl.episodes.grammar import Grammar
from verl.episodes.segment import Author
from verl.episodes.trajectory import Branch, Episode, Sampled, StopReason
from verl.episodes.turn import Turn
from verl.protocol import DataProto

OnGroup = Callable[[list[Episode]], object]
RunEpisode = Callable[[Engine, Episode, "TurnSettings"], Awaitable[None]]
# In asynchronous training, `meta_info[QUEUE]` starts a batch's episodes, and returns the groups that finish first.
QUEUE = "queue"


@dataclass(frozen=True)
class TurnSettings:
    """Travels with a batch of prompts, as `meta_info["turn_settings"]`."""

    sampling: Sampling
    seed: int
    grammar_after: Callable[[Sequence[int]], Grammar]  # a context's ids
    read: Callable[[list[int], Grammar], Turn]  # the dialect's reading of a turn's ids
    paced: bool = False  # the engine waits for every reply, so that its batches are the same in every run
    on_token: Callable[[int], None] | None = None
    on_reply: Callable[[Turn], None] = lambda turn: None  # gets a turn with its reply, before the next begins
    candidates: int = 1  # turns sampled from each state; all but the first become branches
    merge_duplicates: bool = True
    greedy_sample: int | None = None  # the place in each group of an episode that is decoded greedily
    earlier_groups: int = 0  # of other batches, which may still be running on the same engine

    def key_of(self, trajectory: Sampled) -> EpisodeKey:
        return self.earlier_groups + trajectory.group, trajectory.sample


def room_in(trajectory: Sampled, budget: Budget, added: int = 0) -> Limit:
    """How many tokens the next turn may have, once `added` more have been appended."""
    segment = trajectory.segment
    earlier = trajectory.response_length - segment.response_length
    return budget.room(segment.prompt_length, len(segment.ids) + added, earlier)


async def sample_turn(engine: Engine, trajectory: Sampled, settings: TurnSettings, budget: Budget) -> Turn:
    """Append the policy's next turn. If the episode's budget cuts it short, that ends the episode."""
    room = room_in(trajectory, budget)
    # The first candidate has the seed of an unbranched turn, so branching leaves the episode itself as it was.
    place = trajectory.group, trajectory.sample, len(trajectory.turns)
    seed = derive_seed(settings.seed, *place)
    candidate = trajectory.number if isinstance(trajectory, Branch) else 0
    grammar = settings.grammar_after(trajectory.segment.ids)
    key = settings.key_of(trajectory)
    completion = await engine.generate(
        Request(
            ids=tuple(trajectory.segment.ids),
            sampling=GREEDY if trajectory.sample == settings.greedy_sample else settings.sampling,
            max_tokens=min(room.tokens, budget.turn_tokens),
            seed=derive_seed(seed, candidate) if candidate else seed,
            episode=key,
            stop=grammar.stop_strings,
            on_token=settings.on_token,
            group=key[0],
            branch=candidate,
            candidates=settings.candidates,
            grammar=grammar,
        )
    )
    trajectory.segment.append(
        Author.POLICY, completion.ids, completion.log_probs, completion.version, completion.resumed
    )
    turn = settings.read(completion.ids[:-1] if completion.finish is Finish.END_TOKEN else completion.ids, grammar)
    if completion.reasoning or completion.fault:
        turn = replace(turn, reasoning=completion.reasoning, fault=completion.fault)
    if trajectory.segment.opening is not None and len(trajectory.segment.policy_spans) == 1:
        turn = replace(turn, context=trajectory.segment.opening)
    trajectory.turns.append(turn)
    could_go_on = budget.reserve and room.tokens == budget.turn_tokens  # A policy will make room after a whole turn.
    if turn.answer is not None:
        trajectory.stop_reason = StopReason.ANSWER
    elif turn.fault and not turn.text:
        trajectory.stop_reason = StopReason(turn.fault.kind)
    elif completion.finish is Finish.LENGTH and len(completion.ids) == room.tokens and not could_go_on:
        trajectory.stop_reason = StopReason.CONTEXT_FULL
        trajectory.limit_key = room.key
    return turn


async def sample_candidates(engine: Engine, episode: Episode, settings: TurnSettings, budget: Budget) -> list[Branch]:
    """Append the episode's next turn, and return a branch for each other candidate from the same state."""
    start = len(episode.segment.ids)
    branches = list(map(episode.fork, range(1, settings.candidates)))
    candidates: list[Sampled] = [episode, *branches]
    await together(sample_turn(engine, each, settings, budget) for each in candidates)
    distinct: dict[tuple[int, ...], Sampled] = {}
    for each in candidates:
        distinct.setdefault(tuple(each.segment.ids[start:]), each)
    return [each for each in branches if not settings.merge_duplicates or each in distinct.values()]


async def single_turn_episode(engine: Engine, trajectory: Episode, settings: TurnSettings, budget: Budget) -> None:
    await sample_turn(engine, trajectory, settings, budget)
    trajectory.stop_reason = trajectory.stop_reason or StopReason.MAX_TURNS


async def run_episodes(
    engine: Engine,
    prompts: DataProto,
    run_episode: RunEpisode,
    on_group: OnGroup | None = None,
) -> None:
    """`on_group` defaults to the one in `meta_info`. If it is async, it runs while other groups still sample.

    With `meta_info["window"]`, that many groups run at once, and each that ends makes way for the next.
    """
    settings = prompts.meta_info["turn_settings"]
    on_group = on_group or prompts.meta_info.get("on_group")
    pacer = engine if settings.paced and isinstance(engine, Paced) else None

    async def run_one(trajectory: Episode) -> None:
        await run_episode(engine, trajectory, settings)
        if pacer:
            await pacer.finish(settings.key_of(trajectory))

    async def run_groups(queue: Iterator[list[Episode]]) -> None:
        for group in queue:
            await asyncio.gather(*map(run_one, group))
            if on_group and inspect.isawaitable(result := on_group(group)):
                await result

    groups = prompts.groups()
    window = prompts.meta_info.get("window") or len(groups) or 1
    # When paced, whole windows follow each other: the moment at which a group ends must not shape a batch.
    for part in [groups[at : at + window] for at in range(0, len(groups), window)] if pacer else [groups]:
        if pacer:
            await pacer.expect([settings.key_of(each) for group in part for each in group])
        queue = iter(part)
        await asyncio.gather(*(run_groups(queue) for _ in part[:window]))
