"""Sampling alone, on two-search rollouts that share only their prompt: the native engine beside `generate`.

    python benchmarks/sampling.py --data path/to/wikiqa

Both decode the same recorded tokens, in the same precision, with real searches between the turns.
"""

import json
import statistics
import time

import torch
from lock_step import lock_step_rollouts
from step import prepared_setup, setup_parser
from step_ours import rollouts
from step_workload import DISTINCT, recording_agent, replayed_batch
from transformers import AutoModelForCausalLM


def main() -> None:
    arguments = setup_parser(__doc__).parse_args()
    setup = prepared_setup(arguments)
    agent, inputs = recording_agent(setup)
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)

    def lock_step(batch):
        try:  # the weights are already in the setup's dtype, so no autocast
            return lock_step_rollouts(model, agent.tokenizer, agent.manager, batch, torch.float32)
        finally:
            agent.manager.batch_search([])

    samplers = {"native": lambda batch: rollouts(agent, batch).trajectories, "lock_step": lock_step}
    seconds = {name: [] for name in samplers}
    for seed in range(arguments.repeats + 1):
        batch = replayed_batch(agent, inputs, seed, DISTINCT)
        for name, sample in samplers.items():
            start = time.perf_counter()
            episodes = sample(batch)
            seconds[name] += [round(time.perf_counter() - start, 2)] if seed else []  # the first round only warms up
            if [each.ids for each in episodes] != [each.ids for each in batch.recorded]:
                raise RuntimeError(f"{name} did not replay the recorded trajectories")
    speedup = statistics.median(seconds["lock_step"]) / statistics.median(seconds["native"])
    print(json.dumps({"speedup": round(speedup, 2), "dtype": setup.dtype, "seconds": seconds}))


if __name__ == "__main__":
    main()
