"""Search-R1's and verl's keys that set nothing here, each with its reason.

A key for speed, memory or logging has no effect, whatever its value. One that would change what is learned is refused,
unless its value asks for what we do anyway. A name that ends in `.*` stands for a section, and the closest rule wins.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from verl.config.schema import MODEL_KEY
from verl.config.spellings import MULTI_TURN_ENABLE, OVERLONG_BUFFERS, keys_under

_A = "actor_rollout_ref"
_ACTOR = f"{_A}.actor"
_REF = f"{_A}.ref"
_ROLLOUT = f"{_A}.rollout"
_TRAINED, _ROLES, _MODELS = (_ACTOR, "critic"), (_ACTOR, _REF, "critic"), (f"{_A}.model", "critic.model")
_SHARDED = (f"{_ACTOR}.fsdp_config", f"{_REF}.fsdp_config", "critic.model.fsdp_config", "critic.fsdp")
_CORRECTION = "algorithm.rollout_correction"
_THE_MODEL = f"${{{MODEL_KEY}}}"

_NO_EFFECT = {
    "padding is never computed": [
        *keys_under((*_MODELS, _ACTOR), "use_remove_padding"),
        *keys_under((_ACTOR, _REF, *_SHARDED), "pad_to_length"),
        *keys_under(_SHARDED, "pad_to_length_bucket"),
    ],
    "only the policy's own tokens are ever trained on": [
        f"{_ACTOR}.state_masking",
        *keys_under("algorithm.state_masking", "start_state_marker end_state_marker"),
    ],
    "a trajectory always keeps its question and ids": keys_under(
        "data", "return_raw_chat return_raw_input_ids return_full_prompt"
    ),
    "the policy's own tokenizer is used": [
        "data.tokenizer",
        f"{_ROLLOUT}.skip_tokenizer_init",
        *keys_under("critic.model", "tokenizer_path custom_chat_template"),
    ],
    "only text is read": [
        f"{_ACTOR}.freeze_vision_tower",
        *keys_under("data", "image_key image_patch_size video_key audio_key return_multi_modal_inputs"),
        "data.mm_processor_kwargs.*",
    ],
    "questions are read once, by the driver": keys_under(
        "data", "dataloader_num_workers filter_overlong_prompts_workers use_shm validation_shuffle"
    ),
    "tools are named under rollout.multi_turn": keys_under("data", "tool_config_path function_tool_path"),
    "everything is saved under trainer.default_local_dir": keys_under(
        "trainer", "default_hdfs_dir rollout_data_dir validation_data_dir"
    ),
    "a checkpoint is always saved and restored whole": [
        *keys_under(_TRAINED, "checkpoint.*"),
        "trainer.esi_redundant_time",
    ],
    "trainer.max_actor_ckpt_to_keep counts whole checkpoints": keys_under(
        "trainer", "max_critic_ckpt_to_keep del_local_ckpt_after_load remove_previous_ckpt_in_save"
    ),
    "rows always go to workers by token count": ["trainer.balance_batch"],
    "mini-batches are always shuffled, by the seed": keys_under(_TRAINED, "shuffle"),
    "all random numbers follow trainer.seed and trainer.deterministic": [
        *keys_under(_TRAINED, "data_loader_seed"),
        *keys_under((*_SHARDED, _ROLLOUT), "seed full_determinism"),
    ],
    "the schedule follows trainer.total_training_steps": keys_under(_TRAINED, "optim.total_training_steps"),
    "a warm-up's first step always has a rate above 0": keys_under(_TRAINED, "optim.zero_indexed_step"),
    "the optimizer is torch's AdamW": keys_under(
        _TRAINED,
        "optim.optimizer_impl optim.override_optimizer_config.foreach optim.override_optimizer_config.fused",
    ),
    "gradients are freed after each step": keys_under(_SHARDED, "grad_offload"),
    "the reference has no optimizer": [f"{_REF}.fsdp_config.optimizer_offload"],
    "param_offload, optimizer_offload and gradient checkpointing are the ways to save memory": [
        *keys_under(_SHARDED, "offload_policy"),
        *keys_under(_MODELS, "enable_activation_offload tiled_mlp.* use_shm"),
    ],
    "each layer is sharded over all workers": [
        *keys_under(_SHARDED, "wrap_policy.min_num_params wrap_policy.transformer_layer_cls_to_wrap fsdp_size"),
        *keys_under(_SHARDED, "strategy forward_only forward_prefetch reshard_after_forward use_orig_params"),
        *keys_under(_SHARDED, "turbo_config.*"),
        *keys_under(_ROLES, "megatron.*"),
        f"{_REF}.strategy",
    ],
    "sequences are not split among workers": keys_under((*_ROLES, *_SHARDED), "ulysses_sequence_parallel_size"),
    "the trainer chooses its own kernels": [
        *keys_under((_ACTOR, _REF, *_SHARDED), "use_torch_compile"),
        *keys_under(_ACTOR, "use_fused_kernels use_prefix_grouper"),
        *keys_under(_MODELS, "use_fused_kernels fused_kernel_options.* use_liger"),
        *keys_under(_MODELS, "override_config.attn_implementation override_config._attn_implementation"),
        *keys_under(_MODELS, "override_config.use_cache"),
    ],
    "logits are always computed in chunks": keys_under(
        (_ACTOR, _REF, *_SHARDED),
        "entropy_checkpointing entropy_from_logits_with_chunking entropy_from_logits_chunk_size",
    ),
    "the metrics are always the same": [
        *keys_under(_ACTOR, "calculate_entropy calculate_sum_pi_squared sum_pi_squared_checkpointing"),
        *keys_under(_ROLLOUT, "disable_log_stats moe_load_balance_metrics_interval prometheus.* trace.*"),
        *keys_under(OVERLONG_BUFFERS, "log"),
    ],
    "there is no profiler, and timing_s/* times each phase": [
        *keys_under((_A, *_ROLES, _ROLLOUT, "reward_model"), "profiler.*"),
        *keys_under("trainer", "profile_steps npu_profile.*"),
        "global_profiler.*",
    ],
    f"weights and gradients are fp32, and all arithmetic follows {_A}.model.dtype": [
        *keys_under(_SHARDED, "dtype model_dtype mixed_precision.reduce_dtype mixed_precision.buffer_dtype"),
        *keys_under(_SHARDED[1:], "mixed_precision.param_dtype"),
        *keys_under((_ACTOR, _ROLLOUT, *_SHARDED), "qat.*"),
        *keys_under(_ROLLOUT, "dtype quantization quantization_config_file"),
    ],
    "only transformers' own architectures are loaded": [
        *keys_under(_MODELS, "trust_remote_code"),
        "critic.model.external_lib",
        "data.trust_remote_code",
    ],
    f"adapters follow lora_rank, lora_alpha and target_modules under {_A}.model": [
        *keys_under(_MODELS, "lora.*"),
        *keys_under("critic.model", "lora_alpha target_modules exclude_modules"),
    ],
    "the engine's lengths follow those under data": keys_under(_ROLLOUT, "prompt_length response_length"),
    "the engine is always asynchronous, and loads the trainer's weights": keys_under(
        _ROLLOUT, "mode load_format checkpoint_engine.* update_weights_bucket_megabytes layered_summon"
    ),
    "the engine keeps its own settings, and a server takes flags from rollout.engine_args": [
        *keys_under(_ROLLOUT, "engine_kwargs.* enable_chunked_prefill enable_prefix_caching cudagraph_capture_sizes"),
        *keys_under(_ROLLOUT, "scheduling_policy multi_stage_wake_up mtp.*"),
        *keys_under(_MODELS, "mtp.*"),
    ],
    "the sampler's log-probabilities are always kept": keys_under(_ROLLOUT, "calculate_log_probs logprobs_mode"),
    "trainer.v1.trainer_mode says whose devices sample, and only tensor_model_parallel_size splits an engine": [
        f"{_A}.hybrid_engine",
        *keys_under("trainer.v1.separate_async", "hybrid_rollout.* enable_switch"),
        *keys_under(_ROLLOUT, "disaggregation.*"),
        *keys_under(_ROLLOUT, "data_parallel_size expert_parallel_size pipeline_model_parallel_size"),
    ],
    "every step samples anew": [*keys_under(_ROLLOUT, "skip_rollout skip_dump_dir"), "skip.*"],
    "there is one trainer, and trainer.v1.trainer_mode says which episodes it waits for": [
        f"{_ROLLOUT}.over_sample_rate",
        *keys_under("trainer", "use_v1 use_legacy_worker_impl"),
        *keys_under("trainer.v1", "sync.* sampler.sampler_kwargs.* sampler.sync_refill_failed_groups"),
    ],
    "the sampler is sent the weights after each step": ["trainer.v1.separate_async.parameter_sync_step"],
    "the driver runs and scores every episode itself": [
        *keys_under((f"{_ROLLOUT}.agent", "reward", "reward_model"), "num_workers"),
        *keys_under("reward_model", "launch_reward_fn_async use_reward_loop"),
        "reward.reward_manager.module.name",
        "transfer_queue.*",
    ],
    "Ray and the collectives keep their own settings": [
        *("ray_kwargs.*", "ray_init.*", f"{_A}.nccl_timeout", "trainer.ray_wait_register_center_timeout")
    ],
    "history is never rendered again": keys_under(
        f"{_ROLLOUT}.multi_turn", "use_inference_chat_template tokenization_sanity_check_mode"
    ),
    "do_search decides whether there are several turns": [MULTI_TURN_ENABLE, f"{_ROLLOUT}.agent.default_agent_loop"],
    "rollout.n sets the size of a group": keys_under(_ROLES, "rollout_n"),
    "algorithm.adv_estimator decides whether there is a critic": ["critic.enable"],
    "one round is sampled at a time": ["algorithm.filter_groups.max_inflight_gen_batches"],
    "it belongs to a method that is not in use": [
        *keys_under(f"{_ACTOR}.policy_loss", "clip_cov_lb clip_cov_ratio clip_cov_ub kl_cov_ratio ppo_kl_coef"),
        *keys_under(_ACTOR, "policy_loss.dro_beta"),
        *keys_under((_ACTOR, _REF), "router_replay.record_file router_replay.replay_file"),
        "algorithm.pf_ppo.*",
        *("sandbox_fusion.*", "reward.sandbox_fusion.*", "reward_model.sandbox_fusion.*"),
    ],
    "there is one teacher, which shares the trainer's workers and scores as the reference model does": [
        *keys_under("distillation", "n_gpus_per_node nnodes teacher_key"),
        *keys_under("distillation.teacher_models.teacher_model", "key num_replicas inference.*"),
    ],
    "no reward model is run": [
        *keys_under(
            "reward_model",
            "strategy micro_batch_size micro_batch_size_per_gpu max_length ulysses_sequence_parallel_size "
            "use_dynamic_bsz forward_max_token_len_per_gpu enable_resource_pool n_gpus_per_node nnodes rollout.* "
            "model.* model.input_tokenizer model.path model.external_lib model.use_remove_padding "
            "model.fsdp_config.min_num_params model.fsdp_config.param_offload",
        ),
        "reward.reward_model.*",
    ],
}


def _only(keys: list[str], *values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(keys, values)


# The values that pass, besides null.
_REFUSED = {
    "reasoning is always trained on": _only(["algorithm.no_think_rl"], False),
    "no reward model is run, though custom_reward_function may call one": _only(
        ["reward_model.enable", "reward.reward_model.enable"], False
    ),
    "the reward managers are naive, batch and dapo, with reward_model.scorers or custom_reward_function": {
        **_only(["reward_model.reward_loop_source", "reward.reward_manager.source"], "register"),
        **_only(keys_under("reward_model", "reward_loop_class_name reward_loop_module_path")),
        **_only(["reward.reward_manager.module.path"]),
        **_only(keys_under(("sandbox_fusion", "reward.sandbox_fusion", "reward_model.sandbox_fusion"), "url")),
    },
    "training is by FSDP2": _only(keys_under(_TRAINED, "strategy"), "fsdp", "fsdp2"),
    "the optimizer is AdamW, with lr, betas and weight_decay": {
        **_only(keys_under(_TRAINED, "optim.optimizer"), "AdamW"),
        **_only(keys_under(_TRAINED, "optim.override_optimizer_config.*")),
    },
    "the cosine only falls": _only(keys_under(_TRAINED, "optim.num_cycles"), 0.5),
    "docs/algorithms.md lists the methods that are here": {
        **_only(["algorithm.use_pf_ppo"], False),
        **_only(["distillation.distillation_loss.policy_loss_mode"], "vanilla"),
        **_only(keys_under(_MODELS, "mtp.enable_train"), False),
    },
    "policy_loss.loss_mode chooses the loss, also in bypass_mode": _only([f"{_CORRECTION}.loss_type"], "ppo_clip"),
    "training does not simulate quantization": _only(keys_under((_ACTOR, _ROLLOUT, *_SHARDED), "qat.enable"), False),
    "the sampler's choice of experts is not replayed": {
        **_only(keys_under((_ACTOR, _REF), "router_replay.mode"), "disabled"),
        **_only([f"{_ROLLOUT}.enable_rollout_routing_replay"], False),
    },
    "training samples by temperature, top_p and top_k alone": {
        **_only([f"{_ROLLOUT}.do_sample"], True),
        **_only([f"{_ROLLOUT}.ignore_eos"], False),
        **_only([f"{_ROLLOUT}.repetition_penalty"], 1),
        **_only(keys_under(_ROLLOUT, "min_p presence_penalty frequency_penalty"), 0),
    },
    "rollout.n sets how often a question is rolled out": _only([f"{_ROLLOUT}.multi_turn.num_repeat_rollouts"]),
    "there is one episode loop, which tools and interactions extend": _only(
        keys_under(f"{_ROLLOUT}.agent", "agent_loop_config_path custom_async_server.path custom_async_server.name")
    ),
    "questions come from files, in the order of the seed or of data.curriculum": _only(
        [
            *keys_under(("data.custom_cls", "data.datagen", "trainer.v1.sampler.custom_sampler"), "path name"),
            *keys_under("data.sampler", "class_path class_name"),
        ]
    ),
    "a model is read as its folder has it, so change a copy of its config.json or tokenizer": {
        **_only(keys_under(_MODELS, "override_config override_config.*")),
        **_only([f"{_A}.model.custom_chat_template"]),
        **_only([f"{_A}.model.tokenizer_path", *keys_under(_MODELS, "hf_config_path")], _THE_MODEL),
    },
    "no dropout is ever applied": _only(
        keys_under(_MODELS, "override_config.attention_dropout override_config.embd_pdrop override_config.resid_pdrop"),
        0,
    ),
    f"only the actor takes adapters, by lora_rank and target_modules under {_A}.model": {
        **_only([*keys_under(_MODELS, "lora.rank"), "critic.model.lora_rank"], 0),
        **_only([f"{_A}.model.exclude_modules"]),
    },
    "`search-r1 export` makes an adapter into a model to start from": _only(
        keys_under(_MODELS, "lora_adapter_path lora.adapter_path")
    ),
}


@dataclass(frozen=True)
class Rule:
    reason: str
    only: tuple[Any, ...] | None = None  # None lets every value pass

    @property
    def why_idle(self) -> str:
        return self.reason if self.only is None else "it has the only value that is supported"


RULES = {key: Rule(reason) for reason, keys in _NO_EFFECT.items() for key in keys}
RULES |= {key: Rule(reason, only) for reason, keys in _REFUSED.items() for key, only in keys.items()}


def rule_for(key: str) -> Rule | None:
    if key.endswith("._target_"):
        return Rule("it names a class of verl's")
    parts = key.split(".")
    sections = (".".join([*parts[:length], "*"]) for length in range(len(parts), 0, -1))
    return next((RULES[name] for name in (key, *sections) if name in RULES), None)


def refusals(settings: Mapping[str, Any]) -> list[str]:
    """Once all layers are merged, so that an override can fix a file."""
    problems = []
    for key, value in settings.items():
        rule = rule_for(key)
        if rule and rule.only is not None and not _passes(key, value, rule.only, settings):
            usual = next((each for each in rule.only if each != _THE_MODEL), None)
            remedy = f"leave it out, or set {key}={usual if isinstance(usual, str) else json.dumps(usual)}"
            problems.append(f"{key} is not supported as given ({rule.reason}): {remedy}")
    if settings.get("critic.enable") is False and settings.get("algorithm.adv_estimator") == "gae":
        problems.append("critic.enable is false, but GAE needs a critic: set algorithm.adv_estimator=grpo")
    return problems


def _passes(key: str, value: Any, only: tuple[Any, ...], settings: Mapping[str, Any]) -> bool:
    # A key that repeats its namesake in another section is judged there.
    if value in (None, {}, []) or (str(value).startswith("${") and key.rpartition(".")[2] in value):
        return True
    with suppress(TypeError, ValueError):
        value = float(value)
    return value in only or (_THE_MODEL in only and value == settings.get(MODEL_KEY))
