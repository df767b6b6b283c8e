"""The native engine's work off the event loop: one set of weights, their cache, and the requests being decoded."""

import random
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from verl.data.tokenizer import Tokenizer
from verl.engine import Completion, Request, Sampling
from verl.models.fast_paths import FastPaths
from verl.models.loading import Model, is_tuned
from verl.workers.rollout.decoder import Decoder, draw_tokens
from verl.workers.rollout.plain_decoding import PLAIN_SEQUENCES, decode_plainly
from verl.workers.rollout.prefix_index import PrefixIndex
from verl.workers.rollout.scheduler import Job, Scheduler
from verl.workers.rollout.stopping import finish_reason

# Launching a prefill's kernels takes as long as several decode steps, however few its tokens are.
_PREFILL_PAUSE = 8


class Generation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.randomness = random.Random(request.seed)
        for _ in request.written:  # so that an interruption changes no draw
            self.randomness.random()
        self.ids: list[int] = []
        self.log_probs: list[float] = []
        self.is_wanted = True  # the event loop may clear it during a pass


class ModelRunner:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        cache_tokens: int,
        max_sequences: int,
        prefill_tokens: int,
        fast: FastPaths,
        version: int,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.version = version
        self._decoder = Decoder(model, cache_tokens, max_sequences, fast) if is_tuned(model) else None
        self._plain_sequences = min(max_sequences, PLAIN_SEQUENCES[model.device.type])
        self._generations: dict[Job, Generation] = {}
        self._computing = threading.RLock()  # the garbage collector may close an assistant from inside a pass
        self._decodes_apart = fast.paged  # from prefill, in a pass of its own
        pause = _PREFILL_PAUSE if self._decodes_apart else 0
        self.scheduler = Scheduler(PrefixIndex(cache_tokens), max_sequences, prefill_tokens, pause)
        self.capacity = cache_tokens
        self.computed_tokens = 0

    @torch.no_grad()
    def step(self, arrived: Sequence[Generation], threads: int) -> dict[Generation, Completion]:
        """One pass, and what it has finished. torch keeps the number of `threads` for each thread that calls it."""
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for generation in arrived:
            self._admit(generation)
        for job in [job for job, generation in self._generations.items() if not generation.is_wanted]:
            self._remove(job)
        self._completions: dict[Generation, Completion] = {}
        try:
            with self._computing:
                if self._generations:
                    self._forward()
        except BaseException:
            # The index holds slots that were never filled, so the cache is forgotten.
            for job in list(self._generations):
                self._remove(job)
            self.scheduler.forget_cache()
            raise
        return self._completions

    def close(self) -> None:
        """Waits for a pass that an interrupt has left running."""
        with self._computing:
            del self._decoder, self._model
        torch.cuda.empty_cache()  # or the optimizer's state would settle in the cache's blocks, and hold them for good

    def _forward(self) -> None:
        if self._decoder is None:
            jobs = self.scheduler.jobs[: self._plain_sequences]
            return decode_plainly(self._model, jobs, self._sample_plainly, self._is_running)
        if self._decodes_apart:  # the device decodes while the host plans and launches the rest
            self._decoder.compute(chunks := self.scheduler.plan_decoding())
            self.computed_tokens += len(chunks)
        chunks, ready = self.scheduler.plan()
        self._decoder.compute(chunks)
        self.computed_tokens += sum(len(chunk.ids) for chunk in chunks)
        for sampling, rows, uniforms in self._by_sampling(ready):
            jobs = [ready[row] for row in rows]
            self._extend(jobs, *self._decoder.sample(jobs, sampling, uniforms))

    def _sample_plainly(self, jobs: Sequence[Job], logits: Tensor) -> None:
        for sampling, rows, uniforms in self._by_sampling(jobs):
            self._extend([jobs[row] for row in rows], *draw_tokens(logits[rows], sampling, uniforms))

    def _by_sampling(self, jobs: Sequence[Job]) -> Iterator[tuple[Sampling, list[int], list[float]]]:
        """The rows that sample alike, and a random number for each."""
        groups: dict[Sampling, list[int]] = defaultdict(list)
        for row, job in enumerate(jobs):
            groups[self._generations[job].request.sampling].append(row)
        for sampling, rows in groups.items():
            yield sampling, rows, [1 - self._generations[jobs[row]].randomness.random() for row in rows]

    def _extend(self, jobs: list[Job], tokens: list[int], log_probs: list[float]) -> None:
        for job, token, log_prob in zip(jobs, tokens, log_probs, strict=True):
            generation = self._generations[job]
            request = generation.request
            job.ids.append(token)
            generation.ids.append(token)
            generation.log_probs.append(log_prob)
            if request.on_token:
                request.on_token(token)
            if finish := finish_reason(job.ids[len(request.ids) :], request, self._tokenizer):
                self._remove(job)
                self._completions[generation] = Completion(generation.ids, generation.log_probs, finish, self.version)

    def _is_running(self, job: Job) -> bool:
        return job in self._generations and self._generations[job].is_wanted

    def _admit(self, generation: Generation) -> None:
        request = generation.request
        slots = np.empty(len(request.ids) + request.max_tokens, dtype=np.int64)
        job = Job([*request.ids, *request.written], slots, request.episode, request.branch)
        self._generations[job] = generation
        self.scheduler.add(job)

    def _remove(self, job: Job) -> None:
        del self._generations[job]
        self.scheduler.remove(job)
