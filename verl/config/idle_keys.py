"""Which of our own keys do nothing under a configuration, and why."""

from fnmatch import fnmatchcase

from verl.config.algorithm_schema import ESTIMATORS, LOSSES
from verl.config.devices import visible_gpus
from verl.config.distillation_schema import LOSS_SECTION
from verl.config.schema import Config
from verl.config.spellings import keys_under

_A, _R = "actor_rollout_ref", "reward_model"


def why_idle(key: str, config: Config) -> str | None:
    """The reason that one of our own keys does nothing under `config`, if so."""
    actor, algorithm = config.actor_rollout_ref.actor, config.algorithm
    rollout = config.actor_rollout_ref.rollout
    ref = config.actor_rollout_ref.ref
    trainer, model = config.trainer, config.actor_rollout_ref.model
    on_cpu = trainer.device == "cpu" or (trainer.device == "auto" and trainer.workers == 1 and not visible_gpus())
    launching = keys_under(
        f"{_A}.rollout", "python engine_args tensor_model_parallel_size free_cache_engine weight_update"
    )
    serving = keys_under(f"{_A}.rollout", "urls weights_dir")
    mode = trainer.v1
    has_teacher = config.distillation.enabled
    rules = [
        *_distillation_rules(config),
        (not mode.is_async, ["trainer.v1.sampler.*"], "trainer.v1.trainer_mode is sync"),
        (
            mode.trainer_mode != "colocate_async",
            ["*.colocate_async.*"],
            "trainer.v1.trainer_mode is not colocate_async",
        ),
        (
            not mode.has_separate_samplers,
            ["*.separate_async.*", *keys_under(f"{_A}.rollout", "nnodes n_gpus_per_node")],
            "trainer.v1.trainer_mode is not separate_async",
        ),
        (
            mode.is_async and mode.sampler.max_off_policy_threshold != 0,
            ["trainer.deterministic"],
            "a step trains on whichever groups finish first",
        ),
        (not (rollout.uses_servers or mode.is_async), [f"{_A}.rollout.timeout"], "no server samples"),
        (
            not config.uses_critic,
            ["critic.*", "*.critic_warmup"],
            f"{algorithm.adv_estimator.upper()} has no critic",
        ),
        (not actor.use_kl_loss, [f"{_A}.actor.kl_loss_*"], "use_kl_loss is false"),
        (algorithm.kl_ctrl.kl_coef > 0 and not config.kl_in_reward, ["algorithm.kl_*"], "KL is not in the reward"),
        (algorithm.kl_ctrl.type == "fixed", ["*.target_kl", "*.horizon"], "algorithm.kl_ctrl.type is fixed"),
        (not (config.uses_reference or has_teacher), [f"{_A}.ref.*"], "no KL term needs a reference model"),
        (
            not config.do_search,
            ["retriever.*", "max_turns", "data.max_obs_length", "*.multi_turn.*", "*.branching.*", f"{_R}.search.*"],
            "do_search is false",
        ),
        (config.retriever.index is not None, ["retriever.url"], "retriever.index is set"),
        (not config.retriever.reranker, ["retriever.candidates"], "retriever.reranker is not set"),
        (config.agent.prompt_template is not None, [f"agent.{config.prompt_name}"], "agent.prompt_template is set"),
        (actor.optim.lr_warmup_steps is not None, ["*.actor.optim.*_steps_ratio"], "lr_warmup_steps is set"),
        (config.critic.optim.lr_warmup_steps is not None, ["critic.optim.*_steps_ratio"], "lr_warmup_steps is set"),
        (actor.use_dynamic_bsz, [f"{_A}.actor.*_micro_batch_size*"], "use_dynamic_bsz is true"),
        (rollout.log_prob_use_dynamic_bsz, [f"{_A}.rollout.*_micro_batch_size*"], "use_dynamic_bsz is true"),
        (ref.log_prob_use_dynamic_bsz, [f"{_A}.ref.*_micro_batch_size*"], "use_dynamic_bsz is true"),
        (config.critic.use_dynamic_bsz, ["critic.*_micro_batch_size*"], "use_dynamic_bsz is true"),
        (config.data.filter_overlong_prompts, ["data.truncation"], "overlong prompts are left out"),
        (not rollout.val_kwargs.do_sample, ["*.val_kwargs.t*"], "val_kwargs.do_sample is false"),
        (not config.branches, ["*.branching.[!c]*", "*.search.needed"], "algorithm.branching.candidates is 1"),
        (config.warm_start.queries == "question", ["warm_start.candidates"], "warm_start.queries is question"),
        (config.guard.mode == "disable", ["guard.[!m]*", "guard.max_*"], "guard.mode is disable"),
        (not config.uses_reference, ["guard.*kl*"], "no KL term needs a reference model"),
        (rollout.uses_servers, ["trainer.deterministic"], "a server batches requests as they arrive"),
        (not model.lora_rank, ["*.lora_alpha", "*.target_modules"], "lora_rank is 0"),
        (
            model.lora_rank > 0 and not has_teacher,
            [f"{_A}.ref.fsdp_config.*"],
            "with LoRA the actor is its own reference",
        ),
        (not rollout.uses_servers, [*launching, *serving], "the native engine runs inside each worker"),
        (on_cpu and not rollout.uses_servers, ["*.enforce_eager"], "there is no GPU"),
        (
            bool(rollout.urls),
            [*launching, "*.enforce_eager", "*.gpu_memory_utilization"],
            "the servers are already running",
        ),
        (rollout.uses_servers, ["*.kv_cache_tokens"], "the engine sizes its own cache"),
        (on_cpu, ["*_offload", "*.free_cache_engine"], "there is no GPU memory to free"),
        (on_cpu and not rollout.uses_servers, ["*.gpu_memory_utilization"], "there is no GPU"),
        (trainer.resume_mode != "resume_path", ["*.resume_from_path"], "trainer.resume_mode is not resume_path"),
        (actor.optim.lr_scheduler_type == "constant", ["*.actor.optim.min_lr_ratio"], "the rate is constant"),
        (config.critic.optim.lr_scheduler_type == "constant", ["critic.optim.min_lr_ratio"], "the rate is constant"),
    ]
    for applies, patterns, reason in rules + _method_rules(config) + _reward_rules(config):
        if applies and any(fnmatchcase(key, pattern) for pattern in patterns):
            return reason
    return None


def _method_rules(config: Config) -> list[tuple[bool, list[str], str]]:
    """A user's own estimator or loss may read any key."""
    algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
    correction = algorithm.rollout_correction
    estimator = algorithm.adv_estimator if algorithm.adv_estimator in ESTIMATORS else None
    loss = actor.policy_loss.loss_mode if actor.policy_loss.loss_mode in LOSSES else None
    has_no_critic = f"{algorithm.adv_estimator.upper()} has no critic"
    filtering = ["algorithm.filter_groups.m*", "data.gen_batch_size"]
    return [
        (estimator not in (None, "gae"), ["*.lam"], has_no_critic),
        (estimator not in (None, "gae", "reinforce_plus_plus"), ["*.gamma"], has_no_critic),
        (estimator not in (None, "grpo", "grpo_passk"), ["*.norm_adv_by_std_in_grpo"], "the estimator is not grpo"),
        (not algorithm.filter_groups.enable, filtering, "algorithm.filter_groups.enable is false"),
        (loss not in (None, "sapo"), ["*.tau_*"], "the loss is not sapo"),
        (loss in ("sapo", "gpg"), ["*.actor.clip_ratio*"], f"{loss} does not clip"),
        (loss not in (None, "vanilla"), ["*.clip_ratio_c"], "only the vanilla loss has a dual clip"),
        (actor.loss_agg_mode != "seq-mean-token-sum-norm", ["*.actor.loss_scale_factor"], "loss_agg_mode has no scale"),
        (not correction.rollout_is, ["*.rollout_is_*"], "rollout_is is not set"),
        (not correction.rollout_is_threshold, ["*.rollout_is"], "rollout_is_threshold is null"),
        (not correction.rollout_rs, ["*.rollout_rs_threshold"], "rollout_rs is not set"),
        (correction.weighs, ["*.tis_imp_ratio_cap"], "rollout_is is set"),
        (config.reward_model.reward_manager != "dapo", [f"{_R}.reward_kwargs.*"], "the reward manager is not dapo"),
    ]


def _distillation_rules(config: Config) -> list[tuple[bool, list[str], str]]:
    loss = config.distillation.distillation_loss
    of_rl = keys_under(f"{_A}.actor", "*kl_loss* entropy_coeff llds_coef clip_ratio* policy_loss.*")
    of_rl += ["critic.*", *keys_under("algorithm", "adv_estimator *kl_*"), f"{LOSS_SECTION}.*_coef"]
    return [
        (not config.distillation.enabled, ["distillation.[!e]*"], "distillation.enabled is false"),
        (not config.learns_from_rewards, of_rl, "use_task_rewards is false"),
        (not loss.uses_topk, keys_under(LOSS_SECTION, "topk log_prob_min_clamp"), "it reads the sampled token alone"),
        (not loss.loss_mode.endswith("tail"), [f"{LOSS_SECTION}.tail_*"], "loss_mode is not forward_kl_topk_tail"),
        (not loss.use_policy_gradient, [f"{LOSS_SECTION}.clip_*"], "use_policy_gradient is false"),
    ]


def _reward_rules(config: Config) -> list[tuple[bool, list[str], str]]:
    scorers = config.scorers.values()
    seper = config.reward_model.seper_config
    by = config.data.curriculum.by
    sampling = keys_under(f"{_R}.seper_config", "num_generations max_new_tokens entailment_* seed computation_*")
    return [
        (not config.do_search or config.agent.searcher, ["*.unsupported_answer"], "no policy searches and answers"),
        ("format" not in scorers, [f"{_R}.*_score"], "no source has the format scorer, as under main_ppo_format"),
        ("shaped" not in scorers, [f"{_R}.shaped.*"], f"no source has the shaped scorer: see {_R}.scorers"),
        ("seper" not in scorers, [f"{_R}.*seper_weight", f"{_R}.seper_config.*[!d]"], "no source has the seper scorer"),
        ("custom" not in scorers, ["custom_reward_function.*"], "no source has the custom scorer"),
        (not config.judge.model, ["judge.*"], "judge.model is not set"),
        (seper.belief == "likelihood", sampling, "the likelihood belief samples nothing"),
        (bool(seper.model_path), [f"{_R}.seper_config.generator"], "seper_config.model_path is set"),
        (seper.combination == "max", [f"{_R}.seper_weight"], "the max combination has no weight"),
        (not config.reward_model.search.rewards_evidence, ["*.search.depth", "*.near_miss"], "no evidence is rewarded"),
        (not by, ["data.curriculum.[!b]*"], "data.curriculum.by is not set"),
        (by != "pass_rate", ["data.curriculum.pass_rates"], "data.curriculum.by is not pass_rate"),
    ]
