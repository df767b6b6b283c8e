"""The selftest's three stages. Each yields rows of its table."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file

from search_r1.selftest.colour_task import ColourTask
from search_r1.selftest.random_models import model_config, save_random_model
from search_r1.selftest.speed import ROLLOUTS, Lengths, time_decoding, time_step, training_sampling
from verl.config import Config, load_config, resolve_budget
from verl.console import say
from verl.data.tokenizer import Tokenizer
from verl.models.fast_paths import NO_FAST_PATHS
from verl.models.flops import matmul_rate
from verl.models.loading import choose_dtype, choose_kernels
from verl.runs.run_folder import read_log
from verl.runs.saved_episodes import METRICS
from verl.workers.actor_rollout import LocalActorRollout
from verl.workers.comparison import LIMITS, Comparison, Errors
from verl.workers.fast_path_check import obstacles, trials
from verl.workers.memory_fit import MemoryPlan, device_memory
from verl.workers.worker_group import WorkerGroup

A = "actor_rollout_ref"
_QWEN_3B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 11_008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
}
_BYTES_BESIDE_LAYERS, _BYTES_A_LAYER = 19e9, 1.7e9  # of the speed stage, by doctor's estimate, with a margin
_LEARNING_STEPS, _ASYNCHRONOUS_STEPS = 80, 10
_LEAST_SCORE, _LEAST_GAIN = 0.7, 0.3
_MOST_RESUME_ERROR = 0.05  # of a step's change in the weights


@dataclass(frozen=True)
class Row:
    name: str
    status: Literal["ok", "FAILED", "not run", "measured"]
    detail: str
    metrics: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    sizes: dict[str, Any]
    longest_compared: int
    questions: int
    lengths: Lengths
    decoded: tuple[int, int]  # sequences, and the tokens of each
    # At 1, a random model's nucleus is most of a large vocabulary, and takes a slow path that a real model seldom does.
    temperature: float = 1.0


FULL = Workload(_QWEN_3B, 1500, 16, Lengths(160, 100, 500, shortest=0.5), (256, 1500), temperature=0.2)
TINY = Workload({"vocab_size": 300}, 150, 2, Lengths(16, 8, 50, shortest=0.5), (8, 100))


def workload_within(memory_bytes: float) -> Workload:
    """A smaller card gets fewer layers of the same shape, and so runs the same kernels."""
    layers = max(2, int((memory_bytes - _BYTES_BESIDE_LAYERS) / _BYTES_A_LAYER))
    if layers >= _QWEN_3B["num_hidden_layers"]:
        return FULL
    say(f"to fit {memory_bytes / 1e9:.1f} GB, the model has {layers} of its {_QWEN_3B['num_hidden_layers']} layers")
    return replace(FULL, sizes=_QWEN_3B | {"num_hidden_layers": layers})


@dataclass(frozen=True)
class Stages:
    device: torch.device
    workload: Workload
    scratch: Path
    settings: Sequence[str] = ()
    peak_flops: float | None = None

    def paths(self) -> Iterator[Row]:
        """Sampling, the training pass and its gradient, each against transformers' own pass in float32."""
        choose_kernels(deterministic=False)  # as a run does
        config = model_config("qwen2", **self.workload.sizes)
        comparison = Comparison(config, self.device, self.workload.longest_compared, recompute=True)
        plain = {}
        for dtype, limits in LIMITS.items():
            plain[dtype] = errors = comparison.errors(dtype, NO_FAST_PATHS, samples=True, learns=True)
            yield _compared(str(dtype).removeprefix("torch."), errors, errors.beyond(limits))
        # Triton's interpreter, which stands in for a GPU, is wrong in bfloat16.
        dtype = choose_dtype("auto", self.device) if self.device.type == "cuda" else torch.float32
        reasons = obstacles(config, self.device, dtype)
        yield from (Row(name, "not run", reason) for name, reason in reasons.items() if reason)
        names = [name for name, reason in reasons.items() if not reason]
        for trial in trials(comparison, dtype, names, plain[dtype].allowance(dtype)):
            yield _compared(*trial)

    def speed(self) -> Iterator[Row]:
        with self.device:
            save_random_model(self.scratch / "model", model_type="qwen2", dtype="bfloat16", **self.workload.sizes)
        config, estimate = self._fitted()
        with closing(self._start(config)) as actor_rollout:
            workers = actor_rollout.workers
            taken = workers.fast.names
            if self.device.type == "cuda":
                reasons = obstacles(workers.learners["actor"].model.module.config, self.device, workers.dtype)
                off = [name for name, reason in reasons.items() if not reason and name not in taken]
                failed = bool(off) and not self.settings
                yield Row("start-up check", "FAILED" if failed else "ok", f"on: {taken}; off: {off}")
            rate = self.peak_flops or matmul_rate(self.device, workers.dtype)
            decoding = time_decoding(actor_rollout, training_sampling(config), *self.workload.decoded)
            ours = [time_step(config, actor_rollout, self.workload.lengths, number) for number in (1, 2)][-1]
            usage = workers.usage().metrics
        del workers, actor_rollout
        peak = usage.get("perf/max_memory_reserved_gb", usage["perf/cpu_memory_used_gb"])
        sequences, context = self.workload.decoded
        yield Row(
            "decoding",
            "measured",
            f"{decoding['decode_tokens_per_second']:,.0f} tokens/s for {sequences} sequences of {context}: "
            f"{decoding['decode_share_of_bandwidth']:.0%} of the bandwidth limit",
            decoding,
        )
        ours |= {"mfu": ours["training_flops"] / ours["training_seconds"] / rate, "peak_tflops": rate / 1e12}
        yield Row("step", "measured", f"{_rates(ours)}, MFU {ours['mfu']:.0%} of {rate / 1e12:.3g} TFLOP/s", ours)
        memory = {"peak_gb": peak, "estimated_gb": estimate / 1e9}
        yield Row("memory", "measured", f"{peak:.1f} GB at its peak; doctor estimates {estimate / 1e9:.1f}", memory)

        config, _ = self._fitted(f"{A}.model.tuned=false")
        with closing(self._start(config)) as actor_rollout:
            plain = time_step(config, actor_rollout, self.workload.lengths, 2)
        plain["speedup"] = plain["step_seconds"] / ours["step_seconds"]
        yield Row(
            "transformers' step", "measured", f"{_rates(plain)}; ours is {plain['speedup']:.1f} times as fast", plain
        )

    def learning(self) -> Iterator[Row]:
        task = ColourTask(self.scratch / "task", self.device.type, "auto" if self.device.type == "cuda" else "float32")
        warm = task.warm_start(seed=0)
        own = "trainer.deterministic=true", f"trainer.total_training_steps={_LEARNING_STEPS}"
        trained = task.reinforce(
            warm, "grpo", 0, self.scratch / "run", *own, f"trainer.save_freq={_LEARNING_STEPS - 1}"
        )
        before, after = task.score(warm), task.score(trained)
        has_learned = after >= max(_LEAST_SCORE, before + _LEAST_GAIN)
        scores = {"before": before, "after": after}
        yield Row("learning", "ok" if has_learned else "FAILED", f"exact match {before:.2f} to {after:.2f}", scores)

        earlier = trained.with_name(f"global_step_{_LEARNING_STEPS - 1}")
        resuming = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={earlier}"
        resumed = task.reinforce(warm, "grpo", 0, self.scratch / "resumed", *own, *resuming)
        error = float((_weights(resumed) - _weights(trained)).norm() / (_weights(earlier) - _weights(trained)).norm())
        detail = f"the resumed step differs from the uninterrupted one by {error:.1%} of its size"
        yield Row("resuming", "ok" if error <= _MOST_RESUME_ERROR else "FAILED", detail, {"error": error})
        yield self._asynchronous(task, warm, trained)

    def _asynchronous(self, task: ColourTask, warm: Path, trained: Path) -> Row:
        """The run goes on with episodes that outlive their weights. It stops by itself if the sampler's are stale."""
        own = "trainer.v1.trainer_mode=colocate_async", f"trainer.resume_from_path={trained}"
        steps = f"trainer.total_training_steps={_LEARNING_STEPS + _ASYNCHRONOUS_STEPS}"
        further = task.reinforce(warm, "grpo", 0, self.scratch / "asynchronous", *own, steps)
        staleness = max(row.get("async/staleness_max", 0) for row in read_log(further.parent / METRICS))
        score = task.score(further)
        detail = f"exact match {score:.2f} after {_ASYNCHRONOUS_STEPS} more steps, with a staleness up to {staleness}"
        status: Literal["ok", "FAILED"] = "ok" if staleness and score >= _LEAST_SCORE else "FAILED"
        return Row("asynchronous", status, detail, {"after": score, "staleness": staleness})

    def _fitted(self, *more: str) -> tuple[Config, float]:
        """The step's configuration, and the estimate of its peak."""
        lengths = self.workload.lengths
        defaults = {
            f"{A}.model.path": self.scratch / "model",
            f"{A}.actor.use_kl_loss": True,
            f"{A}.rollout.n_agent": ROLLOUTS,
            f"{A}.rollout.temperature": self.workload.temperature,
            f"{A}.rollout.max_model_len": max(lengths.episode, self.workload.decoded[1] + lengths.turn),
            "algorithm.adv_estimator": "grpo",
            "data.train_batch_size": self.workload.questions,
            "data.max_obs_length": lengths.observation,
            "trainer.device": self.device.type,
        }
        if self.workload.temperature != 1:  # rounding errors grow with the logits
            defaults[f"{A}.rollout.max_sampler_gap"] = LIMITS[torch.bfloat16].sampling / self.workload.temperature
        config = load_config([*self.settings, *more], defaults=defaults)
        free_memory()
        plan = MemoryPlan(config, resolve_budget(config), self.device.type)
        config = plan.fitted(device_memory(self.device, 1))
        return config, plan.estimate(config).peak

    def _start(self, config: Config) -> LocalActorRollout:
        tokenizer = Tokenizer.load(self.scratch / "model")
        workers = WorkerGroup(config, resolve_budget(config), tokenizer, reference=True)
        return LocalActorRollout(workers, config, tokenizer)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _compared(name: str, errors: Errors | None, problem: str | None) -> Row:
    metrics = errors._asdict() if errors else {}
    listed = ", ".join(f"{kind} {error:.1e}" for kind, error in metrics.items())
    return Row(name, "FAILED" if problem else "ok", problem or f"errors: {listed}", metrics)


def _rates(step: dict[str, float]) -> str:
    sampled = step["sampled_tokens"] / step["sampling_seconds"]
    trained = step["tokens"] / step["training_seconds"]
    return f"{step['step_seconds']:.2f} s: samples {sampled:,.0f} tokens/s, trains on {trained:,.0f}"


def _weights(checkpoint: Path) -> torch.Tensor:
    return torch.cat([each.flatten() for each in load_file(checkpoint / "actor" / "model.safetensors").values()])
