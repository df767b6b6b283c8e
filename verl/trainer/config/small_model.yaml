# Branching for a model of some 100M parameters on a CPU, where every token costs. The quick start uses it.

defaults: [branching, _self_]

max_turns: 2
retriever:
  topk: 1
agent:                                 # such a model learns the tags from its warm start, and gains nothing by reasoning
  default_prompt: "Search, then answer.\nQuestion: {question}"
  rag_prompt: "Search, then answer.\nQuestion: {question}{context}"
  direct_prompt: "Answer.\nQuestion: {question}"
data:
  train_batch_size: 6
  max_prompt_length: 1024
  max_response_length: 64
  max_obs_length: 160
actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 2048
    optim:
      lr: 3.0e-5
warm_start:                            # a long and confirmed warm start gives such a model the most right answers
  queries: confirmed
  demonstrations: 2000
  thoughts: false
trainer:
  val_before_train: false
  logger: []
