"""What branching costs: sampling and training on episodes with two searches, with 12 candidates a turn and with one.

python benchmarks/branching.py --model runs/wikiqa/model --questions wikiqa/multi_hop_train.jsonl

Every sampled token is trained on, on both sides. A real step leaves out the turns that have no advantage.
"""

import argparse
import json
import time
from dataclasses import replace
from statistics import fmean, median

from search_r1.builder import running_agent
from verl.config import MODEL_KEY, load_config
from verl.engine import Sampling
from verl.episodes.trajectory import with_branches
from verl.preflight.inputs import check_inputs
from verl.protocol import DataProto
from verl.runs.agent_settings import read_agent_settings
from verl.trainer.ppo.losses import supervised_loss
from verl.trainer.ppo.mini_batches import mini_batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="one that was trained here, and often searches twice")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, settings = parser.parse_known_args()
    fixed = {MODEL_KEY: arguments.model, "data.train_files": [arguments.questions]}
    config = load_config(
        ["--config-name=small_model", *settings], defaults=read_agent_settings(arguments.model), fixed=fixed
    )
    with running_agent(check_inputs(config, train=True, validate=False, search=True), learn=True) as agent:
        size = config.data.train_batch_size

        def sample(prompts, places):
            return agent.manager.run_llm_loop(prompts.select(places)).trajectories

        def prompts(questions, candidates):
            branching = replace(config.algorithm.branching, candidates=candidates)
            return agent.manager.make_prompts(questions, Sampling(1.0), 0, branching=branching)

        def timed(questions, places, candidates):
            start = time.perf_counter()
            episodes = sample(prompts(questions, candidates), places)
            sampled, data = time.perf_counter(), DataProto(with_branches(episodes))
            agent.workers.update("actor", next(mini_batches(data, (), size, 1, 0)), supervised_loss, 0.0)
            return {
                "seconds": time.perf_counter() - start,
                "sampling_seconds": sampled - start,
                "searches": fmean(len(each.searches) for each in episodes),
                "distinct_turns": sum(len(each.own_turns) for each in data.trajectories) / len(episodes),
            }

        questions = agent.train_questions[:: len(agent.train_questions) // (2 * size * arguments.rounds)]
        twice = [each.group for each in sample(prompts(questions, 1), range(len(questions))) if len(each.searches) == 2]
        timed(questions, twice[:1], 1)  # the optimizer makes its state
        rounds = [
            {
                name: timed(questions, twice[at * size :][:size], count)
                for name, count in (("plain", 1), ("branched", 12))
            }
            for at in range(min(arguments.rounds, len(twice) // size))
        ]
    ratios = [each["branched"]["seconds"] / each["plain"]["seconds"] for each in rounds]
    print(json.dumps({"median_ratio": median(ratios), "ratios": ratios, "rounds": rounds}, indent=1))


if __name__ == "__main__":
    main()
