"""Which groups an asynchronous step trains on, on shared devices."""

import asyncio
from collections import Counter
from contextlib import nullcontext

import pytest
import torch

from retrieval.client import RetrieverOutage
from search_r1.analysis.report.page import report_data
from verl.errors import UserError, WorkerFailure
from verl.runs.run_folder import read_log
from verl.utils.reward_manager import RewardFailure, RewardManager, score_exact_match

from support.delays import COLOCATED, SEPARATE, THRESHOLD, trained_episodes, trained_questions
from support.loopback import loopback_only
from support.runs import A, read_rows, weights

DROP = "trainer.v1.sampler.max_off_policy_strategy=drop"
SHORT_EPOCHS = "data.train_data_num=21"  # three batches of 6, and one of 3


def metric(folder, name):
    return [row.get(name) for row in read_rows(folder / "metrics.jsonl")]


@pytest.mark.parametrize(
    ("algorithm", "steps", "more"),
    [
        ("grpo", 2, ["algorithm.filter_groups.enable=true", "data.gen_batch_size=7"]),
        ("ppo", 3, ["trainer.critic_warmup=2", "do_search=false"]),
        ("branching", 8, [SHORT_EPOCHS]),  # Questions of flat groups return from the sixth step on.
    ],
)
def test_with_no_staleness_it_gives_the_weights_of_sync(run, algorithm, steps, more):
    modes = {"sync": [], "async": [COLOCATED, f"{THRESHOLD}=0"]}
    sync, other = (run(*more, *own, algorithm=algorithm, steps=steps, out=name) for name, own in modes.items())
    torch.testing.assert_close(weights(other, steps), weights(sync, steps), atol=0, rtol=0)
    assert any(metric(other, "actor/grad_norm")) and metric(other, "async/staleness_max") == [0] * steps


@pytest.mark.parametrize(("limit", "ahead", "more"), [(1, 1, []), (3, 2.5, []), (2, 2, [DROP]), (None, 0.5, [])])
def test_it_trains_on_the_questions_of_sync_within_the_limit(run, uneven, limit, ahead, more):
    own = f"{THRESHOLD}={limit or 'null'}", f"trainer.v1.colocate_async.num_warmup_batches={ahead}"
    folder = run(COLOCATED, *own, *more, SHORT_EPOCHS, f"{A}.rollout.n_agent=2", steps=8)
    assert list(trained_questions(folder).values()) == [2] * 21
    steps = trained_episodes(folder)
    assert [len(each) for each in steps] == [12, 12, 12, 6] * 2
    oldest = [version - min(min(each.versions) for each in step) for version, step in enumerate(steps)]
    assert oldest == metric(folder, "async/staleness_max") and 0 < max(oldest) <= (limit or 7)


@pytest.mark.parametrize("drops", [False, True])
def test_a_slow_question_is_waited_for_at_the_limit_or_asked_again(run, slowing, drops):
    slow = []

    async def wait(episode, steps):
        if (episode.group, episode.sample, len(slow)) == (0, 0, 0) and steps == [1]:
            slow.append(episode.question.id)
            while drops or steps[-1] < 3:
                await asyncio.sleep(0.005)

    slowing(wait)
    folder = run(COLOCATED, f"{THRESHOLD}=2", *[DROP] * drops, "data.train_data_num=36", steps=6)
    steps = trained_episodes(folder)
    (step,) = {number for number, own in enumerate(steps, 1) for each in own if each.question.id in slow}
    assert (step > 3 if drops else step == 3) and list(trained_questions(folder).values()) == [1] * 36
    assert metric(folder, "async/dropped_groups")[2] >= drops and any(metric(folder, "async/dropped_groups")) == drops
    curves = report_data([folder])["runs"][0]["curves"]
    assert curves["Dropped groups"]["points"][1] == metric(folder, "async/dropped_groups")
    for side in ("learner", "sampler"):
        assert all(0 < share < 1.001 for share in curves[f"The {side}'s idle share"]["points"][1])


def test_a_question_that_returns_gets_one_more_try_however_late_it_is_trained_on(colour_task, warm_model, tmp_path):
    own = COLOCATED, "data.train_batch_size=4", "trainer.total_training_steps=24"
    own += "trainer.max_saved_trajectories=null", f"{A}.rollout.n_agent=2", f"{THRESHOLD}=2", "max_turns=1"
    own += "data.recycle_share=0.9", "guard.mode=disable"
    folder = colour_task.reinforce(warm_model, "grpo", 0, tmp_path, *own, reward_fn=lambda *_: None).parent
    assert set(trained_questions(folder).values()) == {1, 2}


def test_a_stop_before_or_after_a_batch_is_taken_loses_and_repeats_no_question(run, slowing, monkeypatch):
    score = RewardManager.__call__
    faults = {"outage": 3, "reward": 5}

    async def wait(episode, steps):
        if steps[-1] == faults.get("outage"):
            del faults["outage"]
            raise RetrieverOutage("It is down.")

    def scoring(own, episodes, step):
        if step == faults.get("reward"):
            del faults["reward"]
            raise RewardFailure("It is broken.")
        score(own, episodes, step)

    slowing(wait)
    monkeypatch.setattr(RewardManager, "__call__", scoring)
    settings = COLOCATED, "data.train_data_num=48", f"{THRESHOLD}=1"
    for _ in range(2):
        with pytest.raises((RetrieverOutage, RewardFailure), match="is saved"):
            run(*settings, steps=8)
    assert list(trained_questions(run(*settings, steps=8)).values()) == [1] * 48


def test_a_synchronous_run_goes_on_asynchronously_and_validates_between_steps(run, uneven, colour_task):
    run("data.train_data_num=36", steps=2)
    validating = f"data.val_files={colour_task.held_out}", "trainer.test_freq=1", "trainer.resume_with_new_inputs=true"
    folder = run("data.train_data_num=36", COLOCATED, *validating, steps=6)
    assert list(trained_questions(folder).values()) == [1] * 36 and None not in metric(folder, "val/test_score")[2:]


@pytest.mark.parametrize("mode", [COLOCATED, pytest.param(SEPARATE, marks=pytest.mark.slow)])
def test_a_rollback_empties_the_queue(colour_task, warm_model, tmp_path, uneven, mode):
    def reward_fn(episodes, step):
        score_exact_match(episodes)
        for each in episodes:
            each.reward += 0 if step in (8, 9) else 10

    own = "guard.patience=2", "data.train_batch_size=12", "data.train_data_num=144", "trainer.total_training_steps=12"
    own += mode, "trainer.max_saved_trajectories=null", f"{A}.rollout.n_agent=2"
    with loopback_only() if mode == SEPARATE else nullcontext():
        folder = colour_task.reinforce(warm_model, "grpo", 0, tmp_path, *own, reward_fn=reward_fn).parent
    assert [each["step"] for each in read_log(folder / "events.jsonl") if each["kind"] == "rollback"] == [9]
    assert {version for each in trained_episodes(folder)[9] for version in each.versions} == {1}
    assert Counter(trained_questions(folder).values()) == {1: 144}


def test_an_episode_that_never_ends_is_an_error(run, slowing):
    slowing(lambda episode, steps: asyncio.sleep(1000 * (episode.group == 0)))
    with pytest.raises(WorkerFailure, match=r"no turn has ended for 2 s.*rollout\.timeout"):
        run(COLOCATED, f"{A}.rollout.timeout=2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([SEPARATE, f"{A}.rollout.nnodes=2"], "needs a cluster"),
        ([SEPARATE, "trainer.device=cuda"], "1 GPUs that train and 1 that sample, and this machine has 0"),
    ],
)
def test_what_cannot_work_is_refused(run, settings, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match=message):
        run(*settings)
