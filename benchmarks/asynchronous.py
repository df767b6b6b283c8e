"""Asynchronous training beside sync on the tiny task: its score, its time, and the questions that it trains on.

PYTHONPATH=tests python benchmarks/asynchronous.py [key=value ...] [--delay SECONDS] [--seeds 0 1 2] [--modes ...]

Each search takes a log-normal time whose median is --delay, and a query is as slow in every run.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from search_r1.builder import running_agent
from search_r1.selftest.colour_task import RECIPES, ColourTask
from verl.preflight.inputs import check_inputs
from verl.runs.run_folder import RunFolder, read_log
from verl.trainer.ppo.ray_trainer import RayPPOTrainer

from support.delays import MODE, THRESHOLD, DelayedClient, slowness, trained_episodes
from support.runs import configure

# Unpaced, sync is at its fastest: no episode waits for another's search.
SETTINGS = *RECIPES["grpo"], f"{THRESHOLD}=4", "trainer.deterministic=false", "trainer.max_saved_trajectories=null"
GOAL, SMOOTHING = 0.8, 5  # of the training reward, and in steps
SLOW = 3.6  # One name in ten has a search that takes this many times the median.


def train(task: ColourTask, warm: Path, out: Path, delay: float, *settings: str) -> dict[str, float | None]:
    config = configure(warm, *task.settings(*SETTINGS, f"trainer.default_local_dir={out}", *settings))
    inputs = check_inputs(config, train=True, validate=False, search=True)
    inputs = replace(inputs, client=DelayedClient(inputs.client, delay)) if delay else inputs
    with running_agent(inputs, learn=True) as agent:
        RayPPOTrainer(config, agent, RunFolder(config)).fit()
    rows = read_log(out / "metrics.jsonl")
    rewards, clock = [row["critic/score/mean"] for row in rows], list(accumulate(row["timing_s/step"] for row in rows))
    at_goal = [at for at in range(SMOOTHING, len(rows) + 1) if fmean(rewards[at - SMOOTHING : at]) >= GOAL]
    first_half = trained_episodes(out)[: (len(rows) + 1) // 2]  # By the end, every mode has had the same questions.
    shown = "timing_s/gen", "timing_s/update_actor", "async/staleness_mean", "async/dropped_groups"
    return {
        "score": task.score(out / f"global_step_{len(rows)}"),
        "seconds": clock[-1],
        "steps_to_goal": at_goal[0] if at_goal else None,
        "seconds_to_goal": clock[at_goal[0] - 1] if at_goal else None,
        "slow_share": fmean(slowness(each.question.id) > SLOW for step in first_half for each in step),
        **{name: fmean(row[name] for row in rows) for name in shown if name in rows[0]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of RL, from one warm start")
    parser.add_argument("--modes", nargs="+", default=["sync", "colocate_async", "separate_async"])
    parser.add_argument("--delay", type=float, nargs="+", default=[0.0])
    parser.add_argument("--warm", type=Path, help="the task's warm start, if you have it")
    given, settings = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = ColourTask(Path(scratch))
        warm = given.warm or task.warm_start(0, *settings)
        for seed in given.seeds:
            for delay in given.delay:
                for mode in given.modes:
                    out, own = Path(scratch, f"{mode}_{seed}_{delay}"), (f"{MODE}={mode}", f"trainer.seed={seed}")
                    figures = train(task, warm, out, delay, *own, *settings)
                    rounded = {name: value and round(value, 3) for name, value in figures.items()}
                    print(json.dumps({"seed": seed, "delay": delay, "mode": mode, **rounded}), flush=True)


if __name__ == "__main__":
    main()
