import asyncio

from search_r1.selftest.speed import Lengths, scripted_episode
from verl.engine import Completion, Finish, Sampling
from verl.episodes.question import Question
from verl.episodes.trajectory import Episode


class EndsAfter:
    def __init__(self, tokens):
        self.tokens = tokens

    async def generate(self, request):
        count = min(self.tokens, request.max_tokens)
        return Completion([1] * count, [0.0] * count, Finish.END_TOKEN)


def test_the_timed_episodes_do_not_depend_on_where_the_model_ends_its_turns():
    early, late = (Episode(Question("q", "?", ("a",), "nq"), 0) for _ in range(2))
    for episode, tokens in ((early, 3), (late, 100)):
        asyncio.run(scripted_episode(EndsAfter(tokens), episode, Lengths(0, 20, 50, shortest=0.5), 300, Sampling(1.0)))
    assert len(late.segment.log_probs) >= 30 and early.segment.ids == late.segment.ids
