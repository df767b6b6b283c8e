import asyncio

import pytest

from search_r1.llm_agent.generation import LLMGenerationManager
from verl.trainer.ppo.group_queue import GroupQueue

from support.delays import slowness


@pytest.fixture
def run(run):
    """It saves every episode, and does not validate."""
    return lambda *more, **options: run("trainer.max_saved_trajectories=null", "data.val_files=[]", *more, **options)


@pytest.fixture
def slowing(monkeypatch):
    """`slowing(wait)` has each episode await `wait(episode, steps)` after its end. `steps` lists those begun so far."""
    steps, admit, run_episode = [], GroupQueue.admit, LLMGenerationManager.run_episode
    monkeypatch.setattr(GroupQueue, "admit", lambda own, state: steps.append(state.step) or admit(own, state))

    def slowing(wait):
        async def slowly(manager, engine, episode, settings):
            await run_episode(manager, engine, episode, settings)
            await wait(episode, steps)

        monkeypatch.setattr(LLMGenerationManager, "run_episode", slowly)

    return slowing


@pytest.fixture
def uneven(slowing):
    """Some questions always take far longer than others."""
    slowing(lambda episode, steps: asyncio.sleep(0.03 * slowness(episode.question.id)))
