# For `ray job submit --runtime-env=verl/trainer/runtime_env.yaml`, run from the checkout's root.
# Only the code is sent: give data, models and trainer.default_local_dir as absolute paths that every node shares.
working_dir: ./
excludes: [/.git/, /.venv/, /data/, /runs/, /checkpoints/, /verl_checkpoints/]
env_vars:
  TORCH_NCCL_AVOID_RECORD_STREAMS: "1"
