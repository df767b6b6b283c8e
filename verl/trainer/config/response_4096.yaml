# Trajectories of up to 4096 tokens after the prompt, observations included. Use: --config-name=response_4096

defaults: [ppo_trainer, _self_]

max_turns: 5
retriever:
  topk: 5
data:
  length_scope: episode
  max_prompt_length: 2048
  max_response_length: 4096
  max_obs_length: 600
  filter_overlong_prompts: true
actor_rollout_ref:
  model:
    enable_gradient_checkpointing: true
  actor:
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 8000
  rollout:
    max_model_len: 8192
critic:
  model:
    enable_gradient_checkpointing: true
