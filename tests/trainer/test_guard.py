import math
import random

import pytest
import torch

from verl.config import load_config
from verl.runs.run_folder import read_log
from verl.trainer.guard import ENTROPY, GAP, GRAD_NORM, INVALID, KL, REWARD, Guard
from verl.trainer.supervisor import Collapse
from verl.utils.reward_manager import score_exact_match
from verl.workers.worker_group import WorkerGroup

from support.collapse import COLLAPSING, outcome
from support.runs import assert_same_run, untimed, weights

HEALTHY = {REWARD: 0.5, GRAD_NORM: 2.0, KL: 0.03, ENTROPY: 0.6, INVALID: 0.02, GAP: 0.01}


def verdicts(steps, moving=False):
    guard = Guard(load_config().guard)
    return guard, [guard.observe(step, HEALTHY | each, 1000, moving) for step, each in enumerate(steps, start=1)]


def collapses_at(steps, **options):
    return next((step for step, each in enumerate(verdicts(steps, **options)[1], start=1) if each.collapsed), None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (REWARD, 0.1),
        (GRAD_NORM, 150),
        (GRAD_NORM, math.nan),
        (KL, 0.5),
        (ENTROPY, 3),
        (ENTROPY, 0.05),
        (INVALID, 0.5),
        (GAP, 0.2),
    ],
)
def test_each_signal_raises_its_own_alarm_once(name, value):
    *before, first, second = verdicts([{}] * 9 + [{name: value}] * 2)[1]
    assert not any(each.evidence for each in before)
    assert (first.new_alarms, second.new_alarms, list(second.evidence)) == ((name,), (), [name])


# The reward and the entropy of a quick start that ended at 2.4 of 2.5.
QUICK_START = list(
    zip(
        [1.17, 1.02, 1.52, 1.93, 1.68, 2.15, 2.05, 2.23, 2.38, 2.45, 2.33, 2.28, 2.23, 2.07, 2.5, 2.28, 2.4, 2.4],
        [0.41, 0.6, 0.51, 0.33, 0.18, 0.23, 0.18, 0.12, 0.14, 0.25, 0.15, 0.29, 0.59, 0.19, 0.07, 0.16, 0.24, 0.1],
        strict=True,
    )
)


def test_a_run_that_learns_gets_no_warning_however_its_entropy_scatters():
    rewards, entropies = zip(*QUICK_START, strict=True)
    for seed in range(200):
        draw = random.Random(seed)
        later = [each * draw.uniform(0.3, 1.6) for each in draw.choices(entropies[3:], k=len(entropies) - 3)]
        steps = [{REWARD: a, ENTROPY: b} for a, b in zip(rewards, [*entropies[:3], *later], strict=True)]
        assert not any(each.evidence for each in verdicts(steps)[1])


@pytest.mark.parametrize(
    ("last", "alarms"),
    [
        ({ENTROPY: 0.01}, ()),
        ({ENTROPY: 3}, (ENTROPY,)),
        ({ENTROPY: math.nan}, (ENTROPY,)),
        ({ENTROPY: 0.01, REWARD: 0.5}, (ENTROPY, REWARD)),
        ({KL: 0.5}, ()),
        ({KL: 2}, (KL,)),
        ({GAP: 0.055}, ()),
        ({GAP: 0.2}, (GAP,)),
    ],
)
def test_after_learning_a_warning_needs_harm_or_a_change_beyond_the_scatter(last, alarms):
    steps = [{REWARD: reward, ENTROPY: entropy} for reward, entropy in QUICK_START]
    assert verdicts([*steps, steps[-1] | {GAP: 0.029}, steps[-1] | last])[1][-1].new_alarms == alarms


def test_what_is_a_collapse():
    start = [{}] * 20
    assert collapses_at(start + [{REWARD: 0.2}] * 9) == 25
    assert collapses_at(start + [{INVALID: 0.6, ENTROPY: 4}] * 9) == 25
    assert collapses_at(start + [{"actor/skipped_share": 1}] * 9) == 25
    assert collapses_at(start + [{REWARD: 0.5 - 0.005 * step} for step in range(80)]) < 60
    assert collapses_at(start + ([{REWARD: 0.0}] * 3 + [{}] * 9) * 5) is None
    assert collapses_at(start + [{KL: 1, ENTROPY: 0.05}] * 30) is None
    assert collapses_at(start + [{REWARD: 0.2}] * 30, moving=True) is None
    assert collapses_at(start + [{REWARD: 0.2, KL: 1}] * 9, moving=True) == 25


@pytest.mark.parametrize(("questions", "level"), [(2, 0.5), (8, 0.03), (8, 0.4), (8, 0.95), (512, 0.4)])
def test_noise_alone_is_no_collapse(questions, level):
    for seed in range(10):
        draw = random.Random(seed).random
        assert (
            collapses_at([{REWARD: sum(draw() < level for _ in range(questions)) / questions} for _ in range(300)])
            is None
        )


@pytest.mark.parametrize(("usual", "limit"), [(0.1, 10), (3, 30), (20, 100), (500, 1500)])
def test_the_gradient_limit_follows_the_runs_own_norms(usual, limit):
    assert verdicts([{GRAD_NORM: usual}, {GRAD_NORM: 0}] * 4)[0].max_grad_norm == limit


def test_a_checkpoint_is_trusted_only_after_healthy_steps():
    guard, found = verdicts([{}] * 42 + [{REWARD: 0}] * 5)
    assert [step for step, each in enumerate(found, start=1) if each.wants_checkpoint] == [1, 21, 41]
    assert (guard.state.point, guard.state.candidate) == (21, None)


def test_episodes_of_older_weights_cannot_vouch_for_a_checkpoint():
    def first_trusted_at(lag):
        guard = Guard(load_config(["guard.save_freq=3"]).guard)
        steps = (step for step in range(1, 40) if guard.observe(step, {REWARD: 0.5}, 99, False, lag))
        return next(step for step in steps if guard.state.point > 1)

    assert first_trusted_at(4) == first_trusted_at(0) + 4


def test_a_spike_is_skipped_unless_the_guard_only_warns(run, monkeypatch):
    update, calls = WorkerGroup.update, []

    def spiking(workers, role, rows, *rest):
        calls.append(role)
        for row in rows if len(calls) % 5 == 0 else ():
            row.inputs["advantages"].mul_(1000)
        return update(workers, role, rows, *rest)

    monkeypatch.setattr(WorkerGroup, "update", spiking)
    for mode, kind in (("act", "skip"), ("warn", "alarm")):
        folder = run(f"guard.mode={mode}", "trainer.save_freq=1", steps=5, out=mode)
        assert weights(folder, 5)["lm_head.weight"].equal(weights(folder, 4)["lm_head.weight"]) == (mode == "act")
        [event] = read_log(folder / "events.jsonl")
        assert (event["step"], event["kind"], GRAD_NORM in event["evidence"]) == (5, kind, True)


def falling_at(*bad_steps):
    def reward_fn(trajectories, step):
        score_exact_match(trajectories)
        for trajectory in trajectories:
            trajectory.reward += 0 if step in bad_steps else 10

    return reward_fn


@pytest.fixture
def guarded(colour_task, warm_model, tmp_path):
    def run(reward_fn, steps, *more, out="run"):
        settings = (
            "guard.patience=2",
            "guard.save_freq=3",
            "data.train_batch_size=12",
            f"trainer.total_training_steps={steps}",
        )
        return colour_task.reinforce(
            warm_model, "ppo", 0, tmp_path / out, *settings, "trainer.critic_warmup=0", *more, reward_fn=reward_fn
        ).parent

    return run


@pytest.mark.slow
def test_a_rollback_restores_and_corrects_and_survives_a_restart(guarded):
    class Crash(Exception):
        pass

    def crashing(trajectories, step):
        if step == 11:
            raise Crash
        falling_at(8, 9)(trajectories, step)

    with pytest.raises(Crash):
        guarded(crashing, 12)
    folder = guarded(falling_at(8, 9), 12)
    assert_same_run(folder, guarded(falling_at(8, 9), 12, out="unbroken"), 12)
    everything = guarded(falling_at(8, 9), 12, "trainer.save_freq=1", out="everything")
    for role in ("actor", "critic"):
        torch.testing.assert_close(weights(everything, 9, role), weights(everything, 4, role), atol=0, rtol=0)
    before, after = untimed(folder)[8:10]
    assert [after[name] / before[name] for name in ("actor/lr", "critic/lr", "critic/kl_coeff")] == pytest.approx(
        [0.3, 0.3, 2]
    )
    [event] = [each for each in read_log(folder / "events.jsonl") if each["kind"] == "rollback"]
    assert event["step"] == 9 and "weights of step 4" in event["message"] and REWARD in event["evidence"]
    assert len(list(folder.glob("global_step_*"))) <= 3


def test_it_gives_up_after_a_bounded_number_of_rollbacks_and_says_why(guarded, tmp_path):
    with pytest.raises(Collapse, match=r"collapsed 2 times.*critic/score/mean is.*Step 12 is saved"):
        guarded(falling_at(8, 9, 11, 12), 20, "guard.max_rollbacks=1")
    torch.testing.assert_close(weights(tmp_path / "run", 12), weights(tmp_path / "run", 4), atol=0, rtol=0)


def test_a_fall_that_the_restored_weights_share_is_blamed_on_the_data(guarded):
    folder = guarded(falling_at(*range(8, 99)), 16)
    actions = [(each["step"], each["kind"]) for each in read_log(folder / "events.jsonl") if each["kind"] != "alarm"]
    assert actions == [(9, "rollback"), (10, "baseline")]
    assert untimed(folder)[-1]["actor/lr"] == pytest.approx(3e-4)


def test_the_end_of_a_curriculum_is_no_collapse():
    guard, rewards = Guard(load_config().guard), [max(0.3, 0.9 - 0.01 * step) for step in range(100)]
    assert not any(
        guard.observe(step, {REWARD: each}, 1000, step <= 60).collapsed for step, each in enumerate(rewards, 1)
    )
    assert guard.state.point > 60
    assert not any(each.evidence for each in verdicts([{}] * 20 + [{REWARD: 0.2}] * 9, moving=True)[1])


def test_warning_only_changes_no_weight_and_saves_nothing_more(guarded):
    warned, unguarded = (guarded(falling_at(6, 7), 8, f"guard.mode={mode}", out=mode) for mode in ("warn", "disable"))
    torch.testing.assert_close(weights(warned, 8), weights(unguarded, 8), atol=0, rtol=0)
    assert [path.name for path in warned.glob("global_step_*")] == ["global_step_8"]
    assert [each["step"] for each in read_log(warned / "events.jsonl") if each["kind"] == "collapse"] == [7]


@pytest.mark.slow
def test_a_real_collapse_is_recovered_from(colour_task, warm_model, tmp_path):
    unguarded, guarded = (
        outcome(colour_task.reinforce(warm_model, "grpo", 0, tmp_path / mode, *COLLAPSING, f"guard.mode={mode}").parent)
        for mode in ("disable", "act")
    )
    assert unguarded["collapsed"]
    assert guarded["rollbacks"] and guarded["end"] > unguarded["end"] + 0.3
