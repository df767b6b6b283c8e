"""The settings of sampling."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from verl.config.declarations import Trait, section, setting
from verl.config.values import (
    Arguments,
    Count,
    DeviceCount,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    Share,
    Text,
    TextList,
)


@dataclass(frozen=True)
class LogProbConfig:
    log_prob_micro_batch_size: Count | None = setting(None, "rows a pass without gradients, over all workers")
    log_prob_micro_batch_size_per_gpu: Count | None = setting(None, "the same for one worker")
    log_prob_max_token_len_per_gpu: Count | None = setting(
        "${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}", "tokens in such a pass"
    )
    log_prob_use_dynamic_bsz: bool = setting(
        "${actor_rollout_ref.actor.use_dynamic_bsz}", "true: only the token limit applies"
    )


@dataclass(frozen=True)
class ValSamplingConfig:
    do_sample: bool = setting(False, "false: greedy")
    n: Count = setting(1, "episodes a question")
    temperature: NonNegative = setting(1.0, "with do_sample")
    top_p: Share = setting(1.0, "nucleus sampling; 1 is off")
    top_k: int = setting(-1, "-1 is off")


@dataclass(frozen=True)
class MultiTurnConfig:
    format: Literal["tags", "hermes"] | None = setting(
        None, "tags or hermes (JSON); null: hermes with multi_turn.enable and a tools file", Trait.SHAPES_PROMPTS
    )
    tool_config_path: Text | None = setting(None, "a YAML file of tools, in place of search alone")
    function_tool_path: Text | None = setting(None, "a Python file, whose public functions are tools too")
    interaction_config_path: Text | None = setting(None, "a YAML file of simulated users")
    max_user_turns: NonNegativeInt | None = setting(None, "an interaction's messages an episode")
    max_parallel_calls: Count = setting(4, "a turn")
    max_tool_response_length: Count | None = setting(
        None, "characters of a text reply; it lifts a data.max_obs_length that you did not set"
    )
    tool_response_truncate_side: Literal["left", "middle", "right"] = setting(
        "middle", "what stays: left, right, or both ends"
    )
    timeout: Positive = setting(30, "seconds a call, for a tool with none of its own")
    max_failure_share: Fraction = setting(0.5, "of a tool's last 100 calls; past it the run saves and stops")


@dataclass(frozen=True)
class RolloutConfig(LogProbConfig):
    name: Literal["native", "vllm", "sglang"] = setting("native", "native, vllm or sglang; see docs/scaling.md")
    n_agent: Count | None = setting(1, "trajectories a question", Trait.RL_ONLY)
    n: Count | None = setting(None, "the same, in verl's spelling", Trait.RL_ONLY)
    temperature: Positive = setting(1.0, "of sampling", Trait.RL_ONLY, Trait.MOVES_METRICS)
    top_p: Share = setting(0.95, "nucleus sampling; 1 is off", Trait.RL_ONLY, Trait.MOVES_METRICS)
    top_k: int = setting(-1, "-1 is off", Trait.RL_ONLY, Trait.MOVES_METRICS)
    max_model_len: Count | None = setting(
        None, "a further cap on an episode's tokens, beside the model's positions", Trait.RECORDED
    )
    max_num_seqs: Count = setting(256, "episodes decoded together")
    max_num_batched_tokens: Count | None = setting(None, "prefill tokens a pass; null: 8192 on a GPU, 1024 on a CPU")
    gpu_memory_utilization: Share = setting(
        0.5, "native: the KV cache's share of free GPU memory; a server: its share of all"
    )
    kv_cache_tokens: Count | None = setting(None, "its exact size; null: that share, or 2 GB on a CPU")
    val_kwargs: ValSamplingConfig = section(Trait.VALIDATION_ONLY, meaning="validation and `eval`")
    multi_turn: MultiTurnConfig = section(Trait.RECORDED, meaning="see docs/tools.md")
    python: Text | None = setting(None, "a vllm or sglang server's interpreter; null: the trainer's")
    urls: TextList = setting([], "running servers to use, instead of starting any", Trait.SECRET_URLS)
    engine_args: Arguments = setting([], "added to the command that starts a server", Trait.SECRET_FLAGS)
    tensor_model_parallel_size: Count = setting(1, "devices a server")
    enforce_eager: bool = setting(False, "no CUDA graphs")
    free_cache_engine: bool = setting(True, "a server gives up its GPU memory during training")
    weight_update: Literal["auto", "reload", "restart"] = setting(
        "auto", "reload or restart; auto restarts only vLLM on a CPU"
    )
    weights_dir: Text | None = setting(None, "where a server's new weights go; null: a temporary folder")
    max_sampler_gap: Positive | None = setting(None, "above this the run stops; null: 0.2 in bfloat16, 0.01 in float32")
    timeout: Positive = setting(
        1800, "seconds a request to a server; in asynchronous training, seconds with no progress"
    )
    nnodes: NonNegativeInt = setting(0, "machines that sample under separate_async; 0 is one", Trait.RL_ONLY)
    n_gpus_per_node: DeviceCount = setting("${trainer.n_gpus_per_node}", "and the devices of each", Trait.RL_ONLY)

    @property
    def uses_servers(self) -> bool:
        return self.name != "native"

    @property
    def interpreter(self) -> str:
        return str(Path(self.python).expanduser()) if self.python else sys.executable
