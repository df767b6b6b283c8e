"""The driver's own time in one step at the paper's size: the real trainer, on 8 workers that return at once.

    python benchmarks/driver.py [--json]

Every rollout searches twice, with queries of its own. Searches are answered from memory. What would go to a worker is
pickled, and counted.
"""

import argparse
import json
import pickle
import random
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoTokenizer

from retrieval.client import SearchClient
from retrieval.files import short_digest
from retrieval.rankers.index import build_index, open_index
from search_r1.cli.arguments import DEFAULT_MODEL
from search_r1.llm_agent.plan import plan_agent
from verl.config import load_config
from verl.engine import Completion, Finish
from verl.episodes.segment import Author
from verl.models.sharding import split_among_ranks
from verl.preflight.inputs import check_inputs
from verl.runs.run_folder import RunFolder
from verl.trainer.parts import TrainerParts
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.validation import Validator
from verl.workers.actor_rollout import ActorRollout
from verl.workers.interface import Usage, Workers

WORKERS, ROLLOUTS, TOPK, THOUGHT_WORDS = 8, 5, 3, 65
RECIPE = f"""algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n_agent={ROLLOUTS} retriever.topk={TOPK} max_turns=2
    actor_rollout_ref.actor.use_kl_loss=true data.max_obs_length=500 trainer.total_training_steps=2 guard.mode=warn
    trainer.logger=[] trainer.device=cpu""".split()


class Remembered(SearchClient):
    def __init__(self, found):
        self._found = found

    async def search(self, queries, topk):
        return [self._found[query] for query in queries]

    async def aclose(self):
        pass

    def check(self):
        pass


class FirstStepDone(Exception):
    """It leaves out the checkpoint that ends a run."""


class InstantWorkers(Workers, ActorRollout):
    """It stands in for the learner and for the sampler pool."""

    dtype, roles = torch.bfloat16, ("actor",)

    def __init__(self, budget, script):
        self.budget, self._script = budget, script
        self.workers = self
        self._turns, self.bytes_sent = {}, 0

    def send_weights(self):
        pass

    def sampling(self):
        return nullcontext(self)

    async def generate(self, request):
        self.bytes_sent += len(pickle.dumps(request))
        turn = self._turns[request.episode] = self._turns.get(request.episode, -1) + 1
        ids = self._script[request.episode][turn]
        return Completion(ids, [-1.0] * len(ids), Finish.STOP_STRING)

    def compute_log_prob(self, rows):
        self._send(rows)
        return [torch.full([len(row.policy_positions)], -1.0) for row in rows]

    compute_ref_log_prob = compute_values = compute_teacher_scores = compute_log_prob

    def update(self, role, rows, loss, lr, max_grad_norm=None):
        self._send(rows, loss)
        return {"grad_norm": 1.0, "skipped_updates": 0}

    def usage(self):
        return Usage(WORKERS, {}, {"actor": 1.0})

    def _send(self, rows, *more):
        for share in split_among_ranks(rows, WORKERS):
            self.bytes_sent += len(pickle.dumps(([rows[index] for index in share], *more)))

    def _never_called(self, *_):
        raise NotImplementedError

    actor_version = compute_beliefs = save_pretrained = save_state = load_state = close = _never_called


def write_script(plan, questions, store):
    """Each episode's turns as ids, and the passages for each query."""
    randomness, dialect = random.Random(0), plan.generation.dialect(plan.tokenizer, plan.toolbox)
    script, queries = {}, []
    for group, question in enumerate(questions):
        words = question.text.split()
        for sample in range(ROLLOUTS):
            thoughts = [" ".join(randomness.choices(words, k=THOUGHT_WORDS)) for _ in range(3)]
            own = [" ".join(randomness.sample(words, (len(words) + 1) // 2)) for _ in range(2)]
            answer = question.golden_answers[0] if sample % 2 else "nobody"
            texts = [*map(dialect.write_search, thoughts, own), dialect.write_answer(thoughts[-1], answer)]
            script[group, sample] = list(map(plan.tokenizer.encode, texts))
            queries += own
    return script, dict(zip(queries, store.search(queries, TOPK), strict=True))


def measure(data: Path, model: str, count: int, scratch: Path) -> dict[str, float]:
    build_index(data / "corpus.jsonl.gz", scratch / "index")
    fixed = {
        "actor_rollout_ref.model.path": model,
        "data.train_files": sorted(data.glob("*_train.jsonl")),
        "data.train_batch_size": count,
        "data.shuffle_train_dataloader": False,
        "retriever.index": scratch / "index",
        "trainer.default_local_dir": scratch / "run",
    }
    config, found = load_config(RECIPE, fixed=fixed), {}
    plan = plan_agent(replace(check_inputs(config, train=True, validate=False, search=True), client=Remembered(found)))
    script, searched = write_script(plan, plan.train_questions[:count], open_index(scratch / "index"))
    found |= searched
    workers = InstantWorkers(plan.budget, script)
    manager = plan.manager_on(workers)
    parts = TrainerParts(workers, manager, Validator(config, manager, []), plan.train_questions, None)
    trainer, episodes = RayPPOTrainer(config, parts, RunFolder(config)), []
    end_step = trainer._supervisor.end_step

    def end_first_step(record, trajectories):
        end_step(record, trajectories)
        episodes.extend(trajectories)
        raise FirstStepDone(time.perf_counter() - record.started)

    trainer._supervisor.end_step = end_first_step
    try:
        trainer.fit()
    except FirstStepDone as done:
        (seconds,) = done.args
    texts = [
        plan.tokenizer.decode(each.segment.ids[span.start : span.end])
        for each in episodes
        for span in each.spans
        if span.author is not Author.POLICY
    ]
    plain = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    for text in texts:
        plain.encode(text, add_special_tokens=False)
    return {
        "driver_seconds": seconds,
        "tokenize_once_seconds": time.perf_counter() - start,
        "bytes_sent": workers.bytes_sent,
        "episodes": len(episodes),
        "searches": sum(len(each.searches) for each in episodes),
        "tokens": sum(len(each.segment.ids) for each in episodes),
        "ids_digest": short_digest([each.segment.ids for each in episodes]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/wikiqa"), help="the wikiqa folder")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="only its tokenizer is used")
    parser.add_argument("--questions", type=int, default=512)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(given.data, given.model, given.questions, Path(scratch))
    print(json.dumps(result) if given.json else "\n".join(f"{name}: {value}" for name, value in result.items()))


if __name__ == "__main__":
    main()
