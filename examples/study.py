"""Does RL add to its own warm start, for a 135M model on real Wikipedia passages? Stop it at will: it goes on.

    python examples/study.py --data path/to/wikiqa --out runs/study

Two copies can share a folder, each with `OMP_NUM_THREADS=1`: a stage that one has taken is passed over by the other.
"""

import argparse
import fcntl
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet

from retrieval.index import open_index
from search_r1.analysis.scores import compare
from verl.utils.reward_score.qa_em import exact_match, holds_answer
from verl.utils.run_folder import read_log
from verl.utils.saved_episodes import EPISODES, METRICS, read_episode_file, read_summary

A = "actor_rollout_ref"
ACTING = "max_turns=2 retriever.topk=1 data.max_obs_length=220 data.max_response_length=96 data.max_prompt_length=1024"
DEMONSTRATIONS = 384
# With no KL or entropy term, only groups with mixed rewards cost a backward pass.
RL = f"""{A}.rollout.top_p=1 {A}.actor.entropy_coeff=0 algorithm.kl_ctrl.kl_coef=0
{A}.actor.optim.lr_warmup_steps=3 {A}.actor.optim.lr_scheduler_type=cosine {A}.actor.optim.min_lr_ratio=0.1
trainer.save_freq=8 trainer.max_actor_ckpt_to_keep=1 trainer.logger=[]"""
GRPO = f"algorithm.adv_estimator=grpo data.train_batch_size=16 {A}.rollout.n_agent=8 {A}.actor.optim.lr=4e-5"
SEPER = """reward_model.scorers.default=seper
reward_model.seper_config.entailment_model=cross-encoder/nli-deberta-v3-xsmall"""
PPO = f"""algorithm.adv_estimator=gae data.train_batch_size=8 {A}.actor.optim.lr=1e-5
critic.optim.lr=1e-4 trainer.critic_warmup=8"""
# Each with its share of --steps, so that all take about as long.
ARMS = {"grpo": (GRPO, 1.0), "seper": (f"{GRPO} {SEPER}", 0.5), "ppo": (PPO, 1.0)}
ROWS = {
    "direct": "No search",
    "rag": "RAG",
    "warm": "Warm start",
    "more_supervised": "More supervised training",
    "grpo": "GRPO, exact match",
    "seper": "GRPO, SePer",
    "ppo": "PPO",
}


class Study:
    def __init__(self, data: Path, out: Path, model: str, steps: int, settings: list[str]) -> None:
        self.data, self.out, self.model, self.steps = data, out, model, steps
        self.settings, self.done = [*ACTING.split(), *settings], out / "done"
        self.index, self.train, self.val = out / "index", out / "train.parquet", out / "val.parquet"

    def stages(self):
        """Each with its name, the stage that it needs, and its work."""
        yield "index", None, partial(search_r1, "index", self.data / "corpus.jsonl.gz", "--out", self.index)
        yield "prepare", "index", self.prepare
        yield "warm", "prepare", partial(self.supervise, self.model, "warm", DEMONSTRATIONS)
        yield "select", "warm", self.select
        for arm in ARMS:
            yield arm, "select", partial(self.reinforce, arm)
        yield "more_supervised", "grpo", self.supervise_for_as_long_as_grpo
        for name in ROWS:
            model, mode = ("warm", name) if name in ("direct", "rag") else (name, "search")
            yield f"eval_{name}", model, partial(self.evaluate, name, model, mode)

    def prepare(self):
        train, val = (sorted(self.data.glob(f"*_{split}.jsonl")) for split in ("train", "val"))
        search_r1("prepare", *train, "--out", self.train, "--val-files", *val, "--val-out", self.val)

    def select(self):
        """RL gets the training questions that it can win: this model searches for the question as it stands."""
        table = pyarrow.parquet.read_table(self.train)
        found = open_index(self.index).search(table["question"].to_pylist(), 1)
        can_win = [
            any(holds_answer(hit.contents, golds) for hit in hits)
            or any(exact_match(each, golds) for each in ("yes", "no"))
            for hits, golds in zip(found, table["golden_answers"].to_pylist(), strict=True)
        ]
        print(f"RL gets {sum(can_win)} of {len(can_win)} training questions", file=sys.stderr)
        pyarrow.parquet.write_table(table.filter(can_win), self.out / "selected.parquet")

    def supervise(self, model, name, demonstrations, *more):
        flags = "--model", model, "--questions", self.train, "--index", self.index, "--out", self.out / name
        if not (self.out / name).exists():  # it appears whole, a moment before its stage is marked as done
            search_r1("warm-start", *flags, f"warm_start.demonstrations={demonstrations}", *more, *self.settings)

    def supervise_for_as_long_as_grpo(self):
        count = max(1, round(DEMONSTRATIONS * self.seconds("grpo") / self.seconds("warm")))
        self.supervise(self.out / "warm", "more_supervised", count, "trainer.seed=1")

    def reinforce(self, arm):
        recipe, share = ARMS[arm]
        own = {
            f"{A}.model.path": self.out / "warm",
            "data.train_files": self.out / "selected.parquet",
            "retriever.index": self.index,
            "trainer.default_local_dir": self.out / arm,
            "trainer.total_training_steps": max(1, round(share * self.steps)),
        }
        search_r1(
            "train", *RL.split(), *recipe.split(), *(f"{key}={value}" for key, value in own.items()), *self.settings
        )

    def evaluate(self, name, model, mode):
        flags = "--model", self.out / model, "--questions", self.val, "--mode", mode, "--out", self.out / "eval" / name
        search_r1("eval", *flags, *self.settings)

    def seconds(self, stage):
        steps = read_log(self.out / stage / METRICS)  # these outlast an interruption
        return sum(row["timing_s/step"] for row in steps) or float((self.done / stage).read_text())

    def run(self) -> None:
        self.done.mkdir(parents=True, exist_ok=True)
        recipe, record = repr([self.model, self.steps, self.settings, RL, ARMS]), self.done / "recipe"
        if record.exists() and record.read_text() not in ("", recipe):
            sys.exit(f"{self.out} holds a study with other settings: choose another --out")
        record.write_text(recipe)
        while left := [stage for stage in self.stages() if not (self.done / stage[0]).exists()]:
            ready = [(name, work) for name, needs, work in left if not needs or (self.done / needs).exists()]
            if not any(self.try_stage(name, work) for name, work in ready):
                time.sleep(2)

    def try_stage(self, name, work) -> bool:
        with (self.done / f".{name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            if not (self.done / name).exists():
                start = time.perf_counter()
                work()
                (self.done / name).write_text(f"{time.perf_counter() - start:.1f}")
        return True

    def tables(self) -> str:
        """Exact match, and then its change from the warm start's, each with a 95% interval."""
        summaries = {name: with_sources(read_summary(self.out / "eval" / name)) for name in ROWS}
        episodes = {name: read_episode_file(self.out / "eval" / name / EPISODES) for name in ROWS}
        header = [f"{name} ({each['count']})" for name, each in summaries["warm"].items()]
        scores, changes = [["Exact match", "Minutes", *header]], [["Against the warm start", *header]]
        for name, label in ROWS.items():
            minutes = "" if name in ("direct", "rag") else f"{self.seconds(name) / 60:.0f}"
            cells = [
                "{:.3f} ({:.2f} to {:.2f})".format(each["em"], *each["em_interval"])
                for each in summaries[name].values()
            ]
            scores.append([label, minutes, *cells])
            if name != "warm":
                paired = with_sources(compare(episodes["warm"], episodes[name])).values()
                cells = [
                    "{:+.3f} ({:+.3f} to {:+.3f})".format(each["difference"], *each["interval"]) for each in paired
                ]
                changes.append([label, *cells])
        return f"{markdown(scores)}\n\n{markdown(changes)}"


def search_r1(*arguments):
    command = [sys.executable, "-m", "search_r1.cli", *map(str, arguments)]
    if status := subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(status)


def with_sources(figures):
    return {"All": figures, **figures["by_source"]}


def markdown(rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="corpus.jsonl.gz, *_train.jsonl and *_val.jsonl")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=32, help="of GRPO with exact match (default: %(default)s)")
    arguments, settings = parser.parse_known_args()
    study = Study(arguments.data, arguments.out, arguments.model, arguments.steps, settings)
    study.run()
    print(study.tables())
    search_r1("report", arguments.out)
