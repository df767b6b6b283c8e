# Trajectories of up to 30720 tokens after the prompt, observations included. Use: --config-name=response_30720

defaults: [ppo_trainer, _self_]

max_turns: 10
retriever:
  topk: 5
data:
  length_scope: episode
  max_prompt_length: 2048
  max_response_length: 30720
  max_obs_length: 2000
  filter_overlong_prompts: true
actor_rollout_ref:
  model:
    enable_gradient_checkpointing: true
  actor:
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 23000
  rollout:
    max_model_len: 32768
critic:
  model:
    enable_gradient_checkpointing: true
