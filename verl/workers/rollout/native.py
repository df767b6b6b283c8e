"""The native engine: transformers' models with continuous batching and a prefix cache, on a CPU or a GPU."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from verl.data.tokenizer import Tokenizer
from verl.engine import Completion, EpisodeKey, Finish, Request
from verl.models.fast_paths import NO_FAST_PATHS, FastPaths
from verl.models.loading import Model
from verl.workers.rollout.model_runner import Generation, ModelRunner

_PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
# All engines share one thread, since each thread that computes brings its own set of OpenMP workers.
_FORWARD_THREAD = ThreadPoolExecutor(1, "forward")
# The requests that a completion sets off all join the next pass, so timing does not decide its batch.
_LOOP_TURNS_AFTER_A_COMPLETION = 32


class NativeEngine:
    """Its own state belongs to the event loop, and its runner's to the thread of the forward passes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        max_sequences: int,
        prefill_tokens: int | None = None,
        fast: FastPaths = NO_FAST_PATHS,
    ) -> None:
        self._tokenizer = tokenizer
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._fast = fast
        self._task: asyncio.Task[None] | None = None
        self._waiting: dict[Generation, asyncio.Future[Completion]] = {}
        self._arrived: list[Generation] = []  # since the last pass began
        self._paced: set[Hashable] = set()
        self._between_turns: set[Hashable] = set()  # of the paced episodes
        self._unfinished: Counter[Hashable] = Counter()  # each episode's candidates
        self._interrupted: list[Generation] = []  # They return once the pass that is running has ended.

    def load_weights(self, model: Model, cache_tokens: int, version: int = 0) -> None:
        """The weights must not change while they are loaded. Each set gets an empty cache."""
        prefill = self._prefill_tokens or _PREFILL_TOKENS[model.device.type]
        self.runner = ModelRunner(
            model, self._tokenizer, cache_tokens, self._max_sequences, prefill, self._fast, version
        )

    def sleep(self) -> None:
        """Free the weights and the cache now, for the training pass that follows."""
        self.runner.close()
        del self.runner
        for state in (self._arrived, self._interrupted, self._paced, self._between_turns, self._unfinished):
            state.clear()

    async def generate(self, request: Request) -> Completion:
        capacity = self.runner.capacity
        if not request.ids or request.max_tokens < 1 or len(request.ids) + request.max_tokens > capacity:
            raise ValueError(f"a request needs a prompt, a token to sample, and at most {capacity} tokens in all")
        generation = Generation(request)
        result = self._waiting[generation] = asyncio.get_running_loop().create_future()
        self._arrived.append(generation)
        self._unfinished[request.episode] += 1
        if self._unfinished[request.episode] >= request.candidates:
            self._between_turns.discard(request.episode)
        self._wake()
        try:
            completion: Completion = await result
            return completion
        finally:
            self._retire(generation)

    async def expect(self, episodes: Sequence[EpisodeKey]) -> None:
        self._paced, self._between_turns = set(episodes), set(episodes)
        self.runner.scheduler.enrol(episodes)

    async def finish(self, episode: EpisodeKey) -> None:
        self._paced.discard(episode)
        self._between_turns.discard(episode)
        self._wake()

    async def interrupt(self) -> None:
        self._interrupted = list(self._waiting)

    def _wake(self) -> None:
        if self._waiting and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            for _ in range(_LOOP_TURNS_AFTER_A_COMPLETION):
                await asyncio.sleep(0)
            if not self._waiting or self._between_turns:
                return
            try:
                self._deliver(await self._next_completions())
            except Exception as error:
                for generation in list(self._waiting):
                    if result := self._retire(generation):
                        result.set_exception(error)

    async def _next_completions(self) -> dict[Generation, Completion]:
        loop, threads = asyncio.get_running_loop(), torch.get_num_threads()
        while self._waiting:
            if interrupted := self._interrupted:
                self._interrupted, version = [], self.runner.version
                return {each: Completion(each.ids, each.log_probs, Finish.INTERRUPTED, version) for each in interrupted}
            arrived, self._arrived = self._arrived, []
            if completions := await loop.run_in_executor(_FORWARD_THREAD, self.runner.step, arrived, threads):
                return completions
        return {}

    def _deliver(self, completions: dict[Generation, Completion]) -> None:
        for generation, completion in completions.items():
            if result := self._retire(generation):
                result.set_result(completion)
                episode = generation.request.episode
                if episode in self._paced and not self._unfinished[episode]:
                    self._between_turns.add(episode)

    def _retire(self, generation: Generation) -> asyncio.Future[Completion] | None:
        """Returns its future, if somebody still waits for that."""
        if (result := self._waiting.pop(generation, None)) is None:
            return None
        generation.is_wanted = False
        self._unfinished[generation.request.episode] -= 1
        return None if result.done() else result
