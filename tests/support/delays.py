"""A retriever whose searches have a long-tailed delay, and what a run has trained on."""

import asyncio
import random
from collections import Counter

from retrieval.client import SearchClient
from verl.runs.run_folder import read_log
from verl.runs.saved_episodes import read_episode_file, step_file

MODE, THRESHOLD = "trainer.v1.trainer_mode", "trainer.v1.sampler.max_off_policy_threshold"
COLOCATED, SEPARATE = f"{MODE}=colocate_async", f"{MODE}=separate_async"


def slowness(query):
    """Log-normal, and the same in every run: the median is 1, and one query in 100 has 10 or more."""
    return random.Random(query).lognormvariate(0, 1)


class DelayedClient(SearchClient):
    """Each query waits by itself, as those of a web search do."""

    def __init__(self, client, median_seconds):
        self._client, self._median_seconds = client, median_seconds
        self.fingerprint = client.fingerprint

    async def search(self, queries, topk):
        await asyncio.sleep(self._median_seconds * max(map(slowness, queries)))
        return await self._client.search(queries, topk)

    async def aclose(self):
        await self._client.aclose()

    def check(self):
        self._client.check()


def trained_episodes(folder):
    """For each step."""
    steps = [row["step"] for row in read_log(folder / "metrics.jsonl") if "training/global_step" in row]
    return [read_episode_file(step_file(folder, "train", step)) for step in steps]


def trained_questions(folder):
    return Counter(each.question.id for step in trained_episodes(folder) for each in step if not each.sample)
