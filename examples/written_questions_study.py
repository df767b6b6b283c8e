"""Does a searcher that is trained on written questions gain as much as one that is trained on people's?

    OMP_NUM_THREADS=1 python examples/written_questions_study.py --data path/to/wikiqa --out runs/written

Stop it at will: it resumes. Start one copy for each idle core. The written arm reads the corpus alone, and the
validation questions are opened only once both arms are trained. Further key=value settings go to every stage.
"""

import argparse
import random
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from stages import SINGLE_HOP_SHARE, Stages, markdown, search_r1

from retrieval.files import read_records, write_jsonl
from verl.runs.saved_episodes import EPISODES, read_episode_file
from verl.utils.reward_score.qa_em import answer_score, shows_answer

ARMS = ("written", "people")
MODELS = [f"{stage}_{arm}" for stage in ("warm", "rl") for arm in ARMS]


class Study(Stages):
    def __init__(self, given, settings):
        super().__init__(given.out, [vars(given), settings])
        self.given, self.settings, self.index = given, settings, given.out / "index"

    def stages(self):
        yield "index", None, partial(search_r1, "index", self.given.data / "corpus.jsonl.gz", "--out", self.index)
        yield "questions_written", "index", self.write
        yield "questions_people", "index", self.gather
        for arm in ARMS:
            yield f"warm_{arm}", f"questions_{arm}", partial(self.supervise, arm)
            yield f"rl_{arm}", f"warm_{arm}", partial(self.reinforce, arm)
        for model in MODELS:
            yield f"eval_{model}", None, partial(self.score, model)

    def run_all(self):
        self.run([name for name, _, _ in self.stages() if not name.startswith("eval_")])
        self.run(None)

    def write(self):
        given, files = self.given, ("--index", self.index, "--out", self.out / "written.jsonl")
        limits = "--count", given.count, f"writer.minutes={given.writing_minutes}"
        search_r1("questions", *files, "--model", given.writer, *limits, *self.settings)

    def gather(self):
        multi_hop, single_hop = (
            [record.fields for record in read_records(self.given.data / f"{kind}_hop_train.jsonl")]
            for kind in ("multi", "single")
        )
        some = random.Random(0).sample(single_hop, round(SINGLE_HOP_SHARE * len(single_hop)))
        write_jsonl(self.out / "people.jsonl", multi_hop + some)

    def supervise(self, arm):
        files = "--questions", self.out / f"{arm}.jsonl", "--index", self.index, "--out", self.out / f"warm_{arm}"
        if not (self.out / f"warm_{arm}").exists():  # It appears whole, a moment before its stage is marked as done.
            own = "--config-name=searcher", f"warm_start.demonstrations={self.given.demonstrations}"
            search_r1("warm-start", "--model", self.given.model, *files, *own, *self.settings)

    def reinforce(self, arm):
        own = {
            "actor_rollout_ref.model.path": self.out / f"warm_{arm}",
            "data.train_files": self.out / f"{arm}.jsonl",
            "trainer.default_local_dir": self.out / f"rl_{arm}",
            "trainer.total_training_minutes": self.given.minutes,
            "trainer.total_training_steps": self.given.steps or "null",
        }
        search_r1("train", "--config-name=searcher", *(f"{key}={value}" for key, value in own.items()), *self.settings)

    def score(self, model):
        """The baselines are the same for every model, so one scores them."""
        files = "--questions", self.given.data / "multi_hop_val.jsonl", "--out", self.out / "eval" / model
        reader = f"reader.model={self.given.reader}", f"reader.cache={self.out / 'replies'}"
        baselines = f"baselines.enable={model == MODELS[0]}", "baselines.reranker=null"
        search_r1("eval", "--model", self.out / model, *files, *reader, *baselines, *self.settings)


def share_of_gain(plain, written, people):
    """With a 95% interval, from drawing the questions again."""
    gains = np.array([written, people], dtype=float) - np.array(plain, dtype=float)
    drawn = gains[:, np.random.default_rng(0).integers(len(plain), size=(2000, len(plain)))].mean(2)
    if gains[1].mean() <= 0:
        return "people's questions gained nothing"
    share = f"{gains[0].mean() / gains[1].mean():.0%}"
    if np.quantile(drawn[1], 0.025) <= 0:
        return f"{share} (of a gain that may be chance)"
    return "{} ({:.0%} to {:.0%})".format(share, *np.quantile(drawn[0] / np.maximum(drawn[1], 1e-9), [0.025, 0.975]))


def results(study):
    """On the questions whose answer a passage can show."""
    folders = {"plain": Path(MODELS[0], "baselines", "plain"), **{model: model for model in MODELS}}
    scores = {}
    for name, folder in folders.items():
        episodes = read_episode_file(study.out / "eval" / folder / EPISODES)
        judged = [each for each in episodes if shows_answer(each) is not None]
        scores[name] = [list(map(score, judged)) for score in (shows_answer, answer_score)]

    rows = [[f"{len(scores['plain'][0])} questions", "Evidence recall", "Exact match", "Minutes, from the corpus"]]
    for name, own in scores.items():
        stage, _, arm = name.partition("_")
        stages = [f"{each}_{arm}" for each in ("questions", "warm", "rl")][: {"plain": 0, "warm": 2, "rl": 3}[stage]]
        minutes = sum(map(study.minutes_of, ["index", *stages]))
        rows.append([name, *(f"{fmean(each):.3f}" for each in own), f"{minutes:.0f}"])
    shares = [["Written questions' share of the gain", "Evidence recall", "Exact match"]]
    for stage in ("warm", "rl"):
        shares.append([stage, *map(share_of_gain, scores["plain"], *(scores[f"{stage}_{arm}"] for arm in ARMS))])
    return f"{markdown(rows)}\n\n{markdown(shares)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="corpus.jsonl.gz, *_hop_train.jsonl and multi_hop_val.jsonl")
    add("--out", type=Path, default=Path("runs/written"))
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--writer", default="google/flan-t5-base")
    add("--reader", default="google/flan-t5-base")
    add("--count", type=int, default=1500, help="questions to write (default: %(default)s)")
    add("--writing-minutes", type=float, default=75, help="or as many as fit in these (default: %(default)s)")
    add("--demonstrations", type=int, default=1000, help="of each warm start (default: %(default)s)")
    add("--minutes", type=float, default=30, help="of RL, for each arm (default: %(default)s)")
    add("--steps", type=int, help="stop RL here, even if it has minutes left")
    study = Study(*parser.parse_known_args())
    study.run_all()
    (study.out / "study.md").write_text(f"{(text := results(study))}\n")
    print(text)
