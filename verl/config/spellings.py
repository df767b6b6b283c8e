"""Keys as Search-R1 and verl spell them: those that mean one of ours, and those that have no effect here."""

from fnmatch import fnmatchcase
from typing import Any

from verl.config.schema import Config

_A = "actor_rollout_ref"

ALIASES = {
    "data.shuffle": "data.shuffle_train_dataloader",
    "data.seed": "trainer.seed",
    "data.train_max_samples": "data.train_data_num",
    "data.val_max_samples": "data.val_data_num",
    f"{_A}.actor.ppo_micro_batch_size_per_gpu": f"{_A}.actor.ppo_micro_batch_size",
    f"{_A}.rollout.log_prob_micro_batch_size_per_gpu": f"{_A}.rollout.log_prob_micro_batch_size",
    f"{_A}.ref.log_prob_micro_batch_size_per_gpu": f"{_A}.ref.log_prob_micro_batch_size",
    "critic.forward_micro_batch_size_per_gpu": "critic.forward_micro_batch_size",
    "critic.ppo_micro_batch_size_per_gpu": "critic.ppo_micro_batch_size",
}

# Both keys are kept, because the one in use also sets the unit of ppo_mini_batch_size.
GROUP_SIZE_KEYS = (f"{_A}.rollout.n_agent", f"{_A}.rollout.n")

_OFFLOADS = [f"{kind}_offload" for kind in ("param", "grad", "optimizer")]
INERT = {
    f"{_A}.model.use_remove_padding": "padding is never computed",
    "critic.model.use_remove_padding": "padding is never computed",
    f"{_A}.actor.state_masking": "only the policy's own tokens are ever trained on",
    f"{_A}.rollout.tensor_model_parallel_size": "the native engine holds whole weights",
    f"{_A}.hybrid_engine": "sampling and training always share the device",
    "algorithm.no_think_rl": "Search-R1 never implemented it",
    "data.return_raw_chat": "a trajectory always keeps its question",
    "trainer.default_hdfs_dir": "checkpoints go to trainer.default_local_dir only",
    **{
        f"{owner}.fsdp_config.{offload}": "models stay on their device"
        for owner in (f"{_A}.actor", f"{_A}.ref", "critic.model")
        for offload in _OFFLOADS
    },
}


def keep_one_group_size(settings: dict[str, Any], given: list[str]) -> str | None:
    """Leave only one of `n_agent` and `n` set, and return a note if the user gave both."""
    candidates = [key for key in GROUP_SIZE_KEYS if settings[key] is not None]
    if len(candidates) < 2:
        return None
    typed = [key for key in given if key in GROUP_SIZE_KEYS]
    # A YAML file lists both keys, and there the one left at 1 was not chosen.
    winner = (typed or [key for key in candidates if settings[key] != 1] or candidates[:1])[-1]
    (loser,) = set(candidates) - {winner}
    overruled = loser in typed or settings[loser] != 1
    settings[loser] = None
    return f"{winner}={settings[winner]} wins over {loser}; they are never multiplied" if overruled else None


def why_idle(key: str, config: Config) -> str | None:
    """The reason that one of our own keys does nothing under `config`, if so."""
    actor, algorithm = config.actor_rollout_ref.actor, config.algorithm
    rollout, ref = config.actor_rollout_ref.rollout, config.actor_rollout_ref.ref
    rules = [
        (not config.uses_critic, ["critic.*", "*.gamma", "*.lam", "*.critic_warmup"], "GRPO has no critic"),
        (not actor.use_kl_loss, [f"{_A}.actor.kl_loss_*"], "use_kl_loss is false"),
        (algorithm.kl_ctrl.kl_coef > 0 and not config.kl_in_reward, ["algorithm.kl_*"], "KL is not in the reward"),
        (algorithm.kl_ctrl.type == "fixed", ["*.target_kl", "*.horizon"], "algorithm.kl_ctrl.type is fixed"),
        (not config.uses_reference, [f"{_A}.ref.*"], "no KL term needs a reference model"),
        (not config.do_search, ["retriever.*", "max_turns", "data.max_obs_length"], "do_search is false"),
        (config.retriever.index is not None, ["retriever.url"], "retriever.index is set"),
        (actor.use_dynamic_bsz, [f"{_A}.actor.*_micro_batch_size"], "use_dynamic_bsz is true"),
        (rollout.log_prob_use_dynamic_bsz, [f"{_A}.rollout.*_micro_batch_size"], "use_dynamic_bsz is true"),
        (ref.log_prob_use_dynamic_bsz, [f"{_A}.ref.*_micro_batch_size"], "use_dynamic_bsz is true"),
        (config.critic.use_dynamic_bsz, ["critic.*_micro_batch_size"], "use_dynamic_bsz is true"),
        (config.data.filter_overlong_prompts, ["data.truncation"], "overlong prompts are left out"),
        (not rollout.val_kwargs.do_sample, ["*.val_kwargs.t*"], "val_kwargs.do_sample is false"),
    ]
    for applies, patterns, reason in rules:
        if applies and any(fnmatchcase(key, pattern) for pattern in patterns):
            return reason
    return None
