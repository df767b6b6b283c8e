"""Kill an asynchronous run's driver or sampler at random moments, and count the questions lost or repeated. Linux.

PYTHONPATH=tests python benchmarks/asynchronous_kills.py [--kills 20] [key=value ...]

Each attempt is forked from this process, which has imported torch and run nothing.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil
import ray

from search_r1.selftest.colour_task import RECIPES, ColourTask
from verl.errors import exit_on_user_error
from verl.trainer.main_ppo import train
from verl.workers.ray_pool import SeparateActorRollout

from support.delays import COLOCATED, SEPARATE, trained_questions
from support.runs import A, configure

VICTIMS = [(COLOCATED, "driver"), (SEPARATE, "sampler"), (COLOCATED, "driver"), (SEPARATE, "sampler")]
VICTIMS += [(SEPARATE, "driver")]
BATCH, STEPS_A_KILL, PATIENCE = 4, 8, 600
FORK = multiprocessing.get_context("fork")


def attempt(model: Path, settings: list[str], sampler) -> None:
    start = SeparateActorRollout.__init__

    def starting(own, learners, workers, samplers):
        start(own, learners, workers, samplers)
        sampler.value = ray.get(samplers.workers[0].__ray_call__.remote(lambda _: os.getpid()))

    SeparateActorRollout.__init__ = starting
    with exit_on_user_error():
        train(configure(model, *settings))


def wait_for_a_write(file: Path, driver) -> None:
    def written():
        return file.stat().st_mtime_ns if file.exists() else None

    before, deadline = written(), time.monotonic() + PATIENCE
    while written() == before:
        if not driver.is_alive() or time.monotonic() > deadline:
            raise RuntimeError("the run has ended or hung before it was killed")
        time.sleep(0.005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--warm", type=Path, help="the task's warm start, if you have it")
    given, more = parser.parse_known_args()
    randomness, steps = random.Random(0), STEPS_A_KILL * (given.kills + 1)
    with tempfile.TemporaryDirectory() as scratch:
        task, out, sampler = ColourTask(Path(scratch)), Path(scratch, "run"), FORK.Value("i")
        if not given.warm:
            (warming := FORK.Process(target=task.warm_start, args=(0, *more))).start()
            warming.join()
        own = f"""data.train_batch_size={BATCH} data.train_data_num={BATCH * steps} {A}.rollout.n_agent=2
            trainer.total_training_steps={steps} trainer.save_freq=2 trainer.max_actor_ckpt_to_keep=2
            trainer.max_saved_trajectories=null trainer.default_local_dir={out} guard.mode=disable""".split()

        def start(mode: str):
            settings = task.settings(*RECIPES["grpo"], *more, *own, mode)
            driver = FORK.Process(target=attempt, args=(given.warm or task.folder / "warm_0", settings, sampler))
            driver.start()
            return driver

        endings = Counter()
        for mode, victim in islice(cycle(VICTIMS), given.kills):
            driver = start(mode)
            for _ in range(randomness.randint(2, 5)):  # The first of these writes is the restart's own.
                wait_for_a_write(out / "metrics.jsonl", driver)
            time.sleep(randomness.uniform(0, 0.3))
            others = psutil.Process(driver.pid).children(recursive=True)
            os.kill(driver.pid if victim == "driver" else sampler.value, signal.SIGKILL)
            driver.join(PATIENCE)
            endings[f"{victim}, {mode.partition('=')[2]}: exit {driver.exitcode}"] += 1
            driver.kill()
            for process in psutil.wait_procs(others, timeout=5)[1]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        (driver := start(COLOCATED)).join()
        counts = trained_questions(out)
    lost, repeated = BATCH * steps - len(counts), sum(count > 1 for count in counts.values())
    print(json.dumps({"endings": endings, "last_exit": driver.exitcode, "lost": lost, "repeated": repeated}))


if __name__ == "__main__":
    main()
