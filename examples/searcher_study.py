"""Does a trained 135M searcher give a frozen reader more right answers than retrieval with no training?

    OMP_NUM_THREADS=1 python examples/searcher_study.py --data path/to/wikiqa --out runs/study

Stop it at will: it resumes. Start one copy for each idle core. To choose settings, add --held-out 600, which scores
training questions that no arm trains on, and never reads the validation files. The stages `index`, `questions` and
`written` train a searcher from the corpus alone.
"""

import argparse
import random
from functools import partial
from pathlib import Path

from searcher_results import AGENTS, BASELINES, MULTI_HOP, RL_ARMS, SEARCHERS, results
from stages import Stages, search_r1

from retrieval.files import read_records, write_jsonl
from verl.utils.reward_score.qa_em import findable_answers

A = "actor_rollout_ref"
# The single-hop questions only teach a searcher to stop, and fewer of them are enough for that.
SINGLE_HOP_SHARE = 0.15


class Study(Stages):
    def __init__(self, given, settings):
        super().__init__(given.out, [{**vars(given), "only": None}, settings])
        self.given, self.settings, self.index = given, settings, given.out / "index"

    def stages(self):
        given = self.given
        yield "index", "", partial(search_r1, "index", given.data / "corpus.jsonl.gz", "--out", self.index)
        yield "split", "index", self.split
        yield "warm", "split", partial(self.supervise, "searcher", given.model, "warm", "mixed", given.demonstrations)
        for seed, arm in enumerate(RL_ARMS):
            yield arm, "warm", partial(self.reinforce, "searcher", "warm", arm, "mixed", f"trainer.seed={seed}")
        yield "supervised", "warm", self.supervise_further
        yield "questions", "index", self.write_questions
        yield (
            "written",
            "questions",
            partial(self.supervise, "searcher", given.model, "written", "written", given.count),
        )
        for arm in SEARCHERS:
            yield f"eval_{arm}_2", f"split {arm}", partial(self.score_searcher, arm)
        for passages in (2, 6):
            for name in BASELINES:
                yield f"eval_{name}_{passages}", "split", partial(self.score_baseline, name, passages)
        yield (
            "agent_supervised",
            "split",
            partial(self.supervise, "small_model", given.model, AGENTS[0], "train", given.agent_demonstrations),
        )
        with_term = f"{A}.actor.answer_loss_coef={given.answer_loss}", f"{A}.actor.optim.lr=1.5e-5"
        yield "agent_rl", "agent_supervised", partial(self.reinforce, "small_model", *AGENTS, "train", *with_term)
        for arm in AGENTS:
            yield f"eval_{arm}", arm, partial(self.score, arm, "val", "--model", self.out / arm)

    def split(self):
        def rows(split):
            files = sorted(self.given.data.glob(f"*_{split}.jsonl"))
            return [record.fields for file in files for record in read_records(file)]

        train, held_out = rows("train"), self.given.held_out
        random.Random(0).shuffle(train)
        val, train = (train[:held_out], train[held_out:]) if held_out else (rows("val"), train)
        mixed = [
            row for at, row in enumerate(train) if row["data_source"] in MULTI_HOP or at % 100 < 100 * SINGLE_HOP_SHARE
        ]
        multi_hop = [row for row in val if row["data_source"] in MULTI_HOP and findable_answers(row["golden_answers"])]
        for name, own in {"train": train, "mixed": mixed, "val": val, "multi_hop": multi_hop}.items():
            write_jsonl(self.out / f"{name}.jsonl", own)

    def write_questions(self):
        """One-hop questions are as few as among people's."""
        files = "--index", self.index, "--out", self.out / "written.jsonl"
        own = "--model", self.given.writer, "--count", self.given.count, "writer.bridge_share=0.85"
        search_r1("questions", *files, *own, *self.settings)

    def supervise(self, preset, model, name, questions, count, *more):
        files = "--questions", self.out / f"{questions}.jsonl", "--index", self.index, "--out", self.out / name
        if not (self.out / name).exists():  # It appears whole, a moment before its stage is marked as done.
            own = f"--config-name={preset}", f"warm_start.demonstrations={count}", *more
            search_r1("warm-start", "--model", model, *files, *own, *self.settings)

    def supervise_further(self):
        """For as many demonstrations as fit RL's time, at the warm start's own pace."""
        count = max(1, round(self.given.minutes * self.given.demonstrations / self.minutes_of("warm")))
        self.supervise("searcher", self.out / "warm", "supervised", "mixed", count, "trainer.seed=1")

    def reinforce(self, preset, start, name, questions, *more):
        own = {
            f"{A}.model.path": self.out / start,
            "data.train_files": self.out / f"{questions}.jsonl",
            "trainer.default_local_dir": self.out / name,
            "trainer.total_training_minutes": self.given.minutes,
            "trainer.total_training_steps": self.given.steps or "null",
        }
        search_r1(
            "train", f"--config-name={preset}", *(f"{key}={value}" for key, value in own.items()), *more, *self.settings
        )

    def score_searcher(self, arm):
        """Training did without the reranker, which acts only on the question's own search."""
        own = "--model", self.out / arm, "baselines.enable=false"
        self.score(f"{arm}_2", "val", *own, *self.reading(2, reranked=True))

    def score_baseline(self, name, passages):
        own = "--model", self.given.model, "--mode", "rag", "--index", self.index
        questions = "val" if passages == 2 else "multi_hop"
        hop = f"retriever.second_hop={'second_hop' in name}"
        self.score(f"{name}_{passages}", questions, *own, hop, *self.reading(passages, "reranked" in name))

    def reading(self, passages, reranked):
        reader = f"reader.model={self.given.reader}", f"reader.passages={passages}"
        reranker = (f"retriever.reranker={self.given.reranker}", "retriever.candidates=20") if reranked else ()
        return *reader, f"reader.cache={self.out / 'replies'}", *reranker

    def score(self, name, questions, *more):
        files = "--questions", self.out / f"{questions}.jsonl", "--out", self.out / "eval" / name
        search_r1("eval", *files, *more, *self.settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="corpus.jsonl.gz, *_train.jsonl and *_val.jsonl")
    add("--out", type=Path, default=Path("runs/study"))
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--reader", default="google/flan-t5-base")
    add("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2", help="for searchers and baselines alike")
    add("--writer", default="google/flan-t5-base")
    add("--count", type=int, default=1500, help="questions that it writes from the corpus (default: %(default)s)")
    add("--held-out", type=int, default=0, help="score this many training questions, and no validation questions")
    add("--demonstrations", type=int, default=600, help="of the searcher's warm start (default: %(default)s)")
    add("--agent-demonstrations", type=int, default=4000, help="of the answering agent's (default: %(default)s)")
    add("--answer-loss", type=float, default=0.1, help="its supervised term in RL (default: %(default)s)")
    add("--minutes", type=float, default=15, help="for each arm, after its warm start (default: %(default)s)")
    add("--steps", type=int, help="stop RL here, even if it has minutes left")
    add("--only", action="append", metavar="STAGE", help="run this stage alone; may be repeated")
    given, settings = parser.parse_known_args()
    Study(given, settings).run(given.only)
    if not given.only:
        (given.out / "study.md").write_text(f"{(text := results(given.out / 'eval'))}\n")
        print(text)
        search_r1("report", given.out)
