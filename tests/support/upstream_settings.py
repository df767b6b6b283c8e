"""Search-R1's scripts and YAML file, rebuilt from their key names and values. `A.` is actor_rollout_ref."""


def _words(text):
    return [word.replace("A.", "actor_rollout_ref.") for word in text.split()]


_COMMON = """
data.train_files=DATA/train.parquet data.val_files=DATA/test.parquet data.train_data_num=null data.val_data_num=null
data.train_batch_size=512 data.val_batch_size=256 data.max_prompt_length=4096 data.max_response_length=500
data.max_start_length=2048 data.max_obs_length=500 data.shuffle_train_dataloader=True algorithm.no_think_rl=false
A.model.path=Qwen/Qwen2.5-3B A.model.enable_gradient_checkpointing=true A.model.use_remove_padding=True
A.actor.optim.lr=1e-6 A.actor.optim.lr_warmup_steps_ratio=0.285 A.actor.ppo_mini_batch_size=256
A.actor.ppo_micro_batch_size=64 A.actor.state_masking=true A.actor.fsdp_config.param_offload=true
A.actor.fsdp_config.grad_offload=true A.actor.fsdp_config.optimizer_offload=true A.rollout.name=vllm
A.rollout.tensor_model_parallel_size=1 A.rollout.gpu_memory_utilization=0.6 A.rollout.log_prob_micro_batch_size=128
A.rollout.temperature=1 A.ref.log_prob_micro_batch_size=128 A.ref.fsdp_config.param_offload=True
trainer.logger=[wandb] +trainer.val_only=false +trainer.val_before_train=true trainer.default_hdfs_dir=null
trainer.n_gpus_per_node=8 trainer.nnodes=1 trainer.save_freq=100 trainer.test_freq=50 trainer.project_name=Search-R1
trainer.experiment_name=nq-search trainer.total_epochs=15 trainer.total_training_steps=1005
trainer.default_hdfs_dir=null trainer.default_local_dir=verl_checkpoints/nq-search max_turns=2
retriever.url=http://127.0.0.1:8000/retrieve retriever.topk=3
"""
_PPO = """
algorithm.adv_estimator=gae algorithm.kl_ctrl.kl_coef=0.001 A.rollout.n_agent=1 A.rollout.top_p=1.0 critic.optim.lr=1e-5
critic.optim.lr_warmup_steps_ratio=0.015 critic.model.path=Qwen/Qwen2.5-3B critic.model.use_remove_padding=True
critic.model.enable_gradient_checkpointing=true critic.ppo_micro_batch_size=8 trainer.critic_warmup=0
critic.model.fsdp_config.param_offload=true critic.model.fsdp_config.grad_offload=true
critic.model.fsdp_config.optimizer_offload=true
"""
_GRPO = """
algorithm.adv_estimator=grpo A.rollout.n_agent=5 A.actor.use_kl_loss=true A.actor.kl_loss_coef=0.001
A.actor.kl_loss_type=low_var_kl reward_model.structure_format_score=0.2 reward_model.final_format_score=0.1
reward_model.retrieval_score=0
"""
_EVALUATE = """
A.actor.optim.lr_warmup_steps_ratio=0.95 critic.optim.lr_warmup_steps_ratio=0.05 trainer.logger=[] max_turns=4
+trainer.val_only=true
"""
SCRIPTS = {
    "ppo": _words(_COMMON + _PPO),
    "grpo": _words(_COMMON + _GRPO),
    "evaluate": _words(_COMMON + _PPO + _EVALUATE),
}

# The keys of its ppo_trainer.yaml that no script passes.
YAML_ONLY = _words("""
do_search=true data.tokenizer=null data.prompt_key=prompt data.return_raw_input_ids=False data.return_raw_chat=False
A.hybrid_engine=True A.model.external_lib=null A.model.override_config={} A.actor.strategy=fsdp
A.actor.use_dynamic_bsz=False A.actor.ppo_max_token_len_per_gpu=16384 A.actor.grad_clip=1.0 A.actor.clip_ratio=0.2
A.actor.entropy_coeff=0.001 A.actor.ppo_epochs=1 A.actor.shuffle=False A.actor.ulysses_sequence_parallel_size=1
A.actor.optim.min_lr_ratio=null A.actor.optim.warmup_style=constant A.actor.optim.total_training_steps=-1
A.actor.fsdp_config.wrap_policy.min_num_params=0 A.actor.fsdp_config.fsdp_size=-1
A.ref.fsdp_config.wrap_policy.min_num_params=0 A.ref.fsdp_config.fsdp_size=-1
A.ref.log_prob_use_dynamic_bsz=${A.actor.use_dynamic_bsz}
A.ref.log_prob_max_token_len_per_gpu=${A.actor.ppo_max_token_len_per_gpu}
A.ref.ulysses_sequence_parallel_size=${A.actor.ulysses_sequence_parallel_size}
A.rollout.top_k=-1 A.rollout.prompt_length=${data.max_prompt_length}
A.rollout.response_length=${data.max_response_length} A.rollout.dtype=bfloat16 A.rollout.ignore_eos=False
A.rollout.enforce_eager=True A.rollout.free_cache_engine=True A.rollout.load_format=dummy_dtensor
A.rollout.max_num_batched_tokens=8192 A.rollout.max_num_seqs=1024 A.rollout.do_sample=True A.rollout.n=1
A.rollout.log_prob_use_dynamic_bsz=${A.actor.use_dynamic_bsz}
A.rollout.log_prob_max_token_len_per_gpu=${A.actor.ppo_max_token_len_per_gpu}
critic.strategy=fsdp critic.ppo_mini_batch_size=${A.actor.ppo_mini_batch_size}
critic.use_dynamic_bsz=${A.actor.use_dynamic_bsz} critic.ppo_epochs=${A.actor.ppo_epochs}
critic.shuffle=${A.actor.shuffle} critic.forward_micro_batch_size=${critic.ppo_micro_batch_size}
critic.ppo_max_token_len_per_gpu=32768 critic.forward_max_token_len_per_gpu=${critic.ppo_max_token_len_per_gpu}
critic.ulysses_sequence_parallel_size=1 critic.grad_clip=1.0 critic.cliprange_value=0.5 critic.optim.min_lr_ratio=null
critic.optim.warmup_style=constant critic.optim.total_training_steps=-1 critic.model.tokenizer_path=${A.model.path}
critic.model.override_config={} critic.model.external_lib=${A.model.external_lib}
critic.model.fsdp_config.wrap_policy.min_num_params=0 critic.model.fsdp_config.fsdp_size=-1
reward_model.enable=False reward_model.strategy=fsdp reward_model.micro_batch_size=64 reward_model.max_length=null
reward_model.ulysses_sequence_parallel_size=1 reward_model.use_dynamic_bsz=${critic.use_dynamic_bsz}
reward_model.forward_max_token_len_per_gpu=${critic.forward_max_token_len_per_gpu}
reward_model.model.input_tokenizer=${A.model.path} reward_model.model.path=~/models/reward
reward_model.model.external_lib=${A.model.external_lib} reward_model.model.use_remove_padding=False
reward_model.model.fsdp_config.min_num_params=0 reward_model.model.fsdp_config.param_offload=False
algorithm.gamma=1.0 algorithm.lam=1.0 algorithm.kl_penalty=kl algorithm.kl_ctrl.type=fixed
algorithm.state_masking.start_state_marker=<information> algorithm.state_masking.end_state_marker=</information>
""")

# Read by its code though absent from that file, and verl's later names.
OTHER_SPELLINGS = _words("""
+A.actor.optim.betas=[0.9,0.999] +critic.optim.weight_decay=0.01 +A.actor.fsdp_config.model_dtype=fp32
+A.actor.fsdp_config.mixed_precision.param_dtype=bf16 +A.actor.fsdp_config.mixed_precision.reduce_dtype=fp32
+critic.model.fsdp_config.mixed_precision.buffer_dtype=fp32 +algorithm.kl_ctrl.horizon=10000
+algorithm.kl_ctrl.target_kl=0.1 +A.rollout.repetition_penalty=1.0 A.rollout.n=5 A.actor.ppo_micro_batch_size_per_gpu=8
A.ref.log_prob_micro_batch_size_per_gpu=8 A.rollout.log_prob_micro_batch_size_per_gpu=8
critic.forward_micro_batch_size_per_gpu=8 data.truncation=left A.rollout.max_model_len=8192
A.rollout.multi_turn.max_tool_response_length=256 A.rollout.multi_turn.max_assistant_turns=3
A.rollout.multi_turn.enable=False A.rollout.agent.default_agent_loop=tool_agent
A.rollout.multi_turn.enable=True data.shuffle=False data.seed=3 data.train_max_samples=-1 data.val_max_samples=-1
algorithm.use_kl_in_reward=False A.actor.optim.lr_scheduler_type=cosine A.actor.optim.lr_warmup_steps=-1
critic.fsdp.param_offload=True custom_reward_function.path=null reward.custom_reward_function.name=compute_score
reward_model.reward_manager=naive reward.reward_manager.name=naive A.actor.clip_ratio_c=3.0 A.actor.clip_ratio_low=0.2
A.actor.clip_ratio_high=0.28 A.actor.loss_agg_mode=token-mean algorithm.norm_adv_by_std_in_grpo=true
A.rollout.val_kwargs.temperature=0 A.rollout.val_kwargs.n=1 A.rollout.mode=async A.model.lora_rank=0
A.model.lora_alpha=16 A.model.target_modules=all-linear A.model.trust_remote_code=false data.reward_fn_key=data_source
trainer.resume_mode=auto trainer.resume_from_path=null trainer.max_actor_ckpt_to_keep=2
trainer.max_critic_ckpt_to_keep=2 trainer.rollout_data_dir=null trainer.validation_data_dir=null
trainer.log_val_generations=0 trainer.balance_batch=true trainer.device=cuda A.rollout.name=sglang_async
""")
