# GRPO for Qwen2.5-3B on one GPU of 24 GB, with LoRA.
#   search-r1 train --config-path=examples --config-name=grpo_3b_lora

defaults: [grpo_3b, _self_]

data:
  train_batch_size: 64
actor_rollout_ref:
  model:
    lora_rank: 32
    lora_alpha: 32
  actor:
    ppo_max_token_len_per_gpu: 8192
    optim:
      lr: 1.0e-5
      lr_warmup_steps_ratio: 0.02
  rollout:
    name: native
trainer:
  n_gpus_per_node: 1
  experiment_name: grpo_3b_lora
