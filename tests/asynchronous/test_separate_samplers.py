"""Samplers in processes of their own, under real Ray."""

import os
import signal

import pytest
import ray
import torch

from verl.errors import WorkerFailure
from verl.trainer.ppo.group_queue import GroupQueue
from verl.trainer.ppo.updates import Updater

from support.delays import SEPARATE, THRESHOLD, trained_questions
from support.loopback import loopback_only
from support.runs import A, read_rows, weights

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def guarded():
    with loopback_only():
        yield


def test_with_no_staleness_it_gives_the_weights_of_sync_also_through_adapters(run, colour_task):
    own = f"{A}.model.lora_rank=4", f"{A}.actor.optim.lr=1e-2", f"data.val_files={colour_task.held_out}"
    sync, separate = run(*own, steps=4, out="sync"), run(*own, SEPARATE, f"{THRESHOLD}=0", steps=4)
    torch.testing.assert_close(weights(separate, 4), weights(sync, 4), atol=0, rtol=0)
    assert len({read_rows(each / "metrics.jsonl")[-1]["val/test_score"] for each in (sync, separate)}) == 1


def test_it_samples_during_updates_and_a_lost_sampler_is_an_error_that_loses_no_question(
    run, uneven, monkeypatch, colour_task, sglang_python
):
    faults, queues, during_updates = {3: signal.SIGKILL, 5: signal.SIGSTOP}, [], []
    admit, update = GroupQueue.admit, Updater.update_actor

    def updating(updater, data, step_state):
        during_updates.append(queues[-1]._episodes.relay._engine is not None)
        if number := faults.pop(step_state.step, None):
            sampler = queues[-1]._actor_rollout._samplers.workers[0]
            os.kill(ray.get(sampler.__ray_call__.remote(lambda _: os.getpid())), number)
        update(updater, data, step_state)

    monkeypatch.setattr(GroupQueue, "admit", lambda own, state: queues.append(own) or admit(own, state))
    monkeypatch.setattr(Updater, "update_actor", updating)
    own = SEPARATE, "data.train_data_num=48", "trainer.save_freq=2", f"{A}.rollout.timeout=15", f"{A}.rollout.n_agent=2"
    for message in ("sampler 0 died", "for 15 s, so a sampler or a tool has stalled"):
        with pytest.raises(WorkerFailure, match=message):
            run(*own, steps=8)
    served = f"{A}.rollout.name=sglang", f"{A}.rollout.python={sglang_python}", f"{A}.rollout.timeout=600"
    folder = run(*own, *served, f"data.val_files={colour_task.held_out}", "trainer.test_freq=3", steps=8)
    assert list(trained_questions(folder).values()) == [1] * 48 and all(during_updates)
    assert any(row["async/staleness_max"] for row in read_rows(folder / "metrics.jsonl"))
