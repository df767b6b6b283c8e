"""The settings of a run as a whole, of its guard and of the warm start."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from verl.config.declarations import Except, Trait, section, setting
from verl.config.values import (
    Count,
    DeviceCount,
    NonNegative,
    NonNegativeInt,
    Positive,
    Share,
    Text,
    TextList,
)


@dataclass(frozen=True)
class WarmStartConfig:
    demonstrations: Count = setting(256, "questions that are demonstrated")
    queries: Literal["question", "random", "confirmed"] = setting(
        "question", "the question itself, or phrases in sight: random, or confirmed by the retriever"
    )
    abstain: bool = setting(False, 'demonstrate "I don\'t know" where the searches show no gold answer')
    candidates: Annotated[int, Field(ge=1, le=256)] = setting(4, "such phrases that are demonstrated from one state")
    thoughts: bool = setting(True, "a stock thought before each action")
    batch_size: Count = setting(4, "rows an optimizer step")
    epochs: Count = setting(1, "passes over the demonstrations")
    lr: Positive = setting(0.0001, "the learning rate")


@dataclass(frozen=True)
class GuardConfig:
    mode: Literal["act", "warn", "disable"] = setting("act", "act, warn or disable")
    patience: Count = setting(5, "bad steps that make a collapse")
    reward_drop: Share = setting(0.3, "a fall by this share of the recent best is bad, if noise cannot explain it")
    healthy_grad_norm: Positive = setting(10, "an update under this is never skipped")
    max_grad_norm: Positive = setting(100, "one over this is skipped, unless the run's norms are usually that large")
    healthy_kl: Positive = setting(0.1, "a KL under this is never bad")
    save_freq: Count = setting(20, "steps between the guard's own checkpoints; it keeps two")
    lr_factor: Share = setting(0.3, "what a rollback multiplies both learning rates by")
    kl_factor: Annotated[float, Field(ge=1, allow_inf_nan=False)] = setting(2.0, "and the KL weight")
    max_rollbacks: NonNegativeInt = setting(3, "after these the run stops")


@dataclass(frozen=True)
class StalenessConfig:
    max_off_policy_threshold: NonNegativeInt | None = setting(
        8, "steps from a group's start to its training, at most; 0 trains as sync does; null: no limit"
    )
    max_off_policy_strategy: Literal["wait", "drop"] = setting(
        "wait", "for a group at that limit; or drop it, and ask its question again"
    )


@dataclass(frozen=True)
class AheadConfig:
    num_warmup_batches: NonNegative = setting(1, "batches that are under way beyond the step's own")


@dataclass(frozen=True)
class AsyncConfig:
    trainer_mode: Literal["sync", "colocate_async", "separate_async"] = setting(
        "sync", "sync, colocate_async or separate_async"
    )
    sampler: StalenessConfig = section()
    colocate_async: AheadConfig = section()
    separate_async: AheadConfig = section()

    @property
    def is_async(self) -> bool:
        return self.trainer_mode != "sync"

    @property
    def has_separate_samplers(self) -> bool:
        return self.trainer_mode == "separate_async"

    @property
    def batches_ahead(self) -> float:
        return (self.separate_async if self.has_separate_samplers else self.colocate_async).num_warmup_batches


@dataclass(frozen=True)
class TrainerConfig:
    seed: int = setting(0, "of all random numbers", Except(Trait.RL_ONLY), Trait.SHAPES_REWARDS)
    deterministic: bool | None = setting(
        None, "bit-identical runs; null: on a CPU, unless a server is searched", Except(Trait.RL_ONLY)
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "cpu, cuda or auto", Except(Trait.RL_ONLY), Trait.SHAPES_REWARDS
    )
    n_gpus_per_node: DeviceCount = setting(
        1, "workers a node, also with device=cpu; auto: the visible GPUs", Except(Trait.RL_ONLY)
    )
    nnodes: Count = setting(1, "machines", Except(Trait.RL_ONLY))
    device_memory_gb: Positive | None = setting(None, "what a run must fit in; null: what each device has")
    total_epochs: Count | None = setting(15, "unless you set it, it gives way to total_training_steps")
    total_training_steps: Count | None = setting(None, "the run ends here, or after a total_epochs that you set")
    total_training_minutes: Positive | None = setting(
        None, "or with the step that passes this time, counted over all restarts"
    )
    critic_warmup: NonNegativeInt = setting(0, "the first step at which the actor is updated")
    val_before_train: bool = setting(True, "validate at step 0")
    val_only: bool = setting(False, "validate, and do not train")
    diagnose: bool = setting(
        True, "find each wrong validation episode's cause, with up to four more searches", Except(Trait.RL_ONLY)
    )
    test_freq: int = setting(-1, "steps between validations; the last step always validates")
    save_freq: int = setting(-1, "steps between checkpoints; the last step is always saved")
    max_saved_trajectories: NonNegativeInt | None = setting(
        256, "of each training step; null keeps all. Validations are saved whole, unless it is 0"
    )
    logger: TextList = setting(
        ["console"], "and wandb, swanlab, tensorboard, mlflow, csv; metrics.jsonl is always written"
    )
    log_val_generations: NonNegativeInt = setting(8, "episodes in the trackers' tables")
    project_name: Text = setting("Search-R1", "for the trackers and the folder")
    experiment_name: Text = setting("default", "the same")
    default_local_dir: Text = setting(
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}", "the run's folder"
    )
    resume_mode: Literal["auto", "disable", "resume_path"] = setting(
        "auto",
        "auto resumes the folder's experiment (typed as key=value, with any changes); disable refuses a used folder",
    )
    resume_from_path: Text | None = setting(
        None, "a run, a global_step_N or its actor; it implies resume_mode=resume_path"
    )
    resume_with_new_inputs: bool = setting(
        False, "resume although the retriever or the questions have changed under the same name"
    )
    inherit_settings: Annotated[bool, BeforeValidator(lambda value: True if value is None else value)] = setting(
        True, "the prompts, budgets, tools and retriever that the model recorded are the defaults"
    )
    max_actor_ckpt_to_keep: Count | None = setting(
        None, "whole checkpoints, besides the best and the guard's; null keeps all"
    )
    keep_best: bool = setting(True, "also save, and keep, the step with the best validation score")
    v1: AsyncConfig = section(meaning="see docs/asynchronous.md")

    @property
    def workers(self) -> int:
        return self.nnodes * self.n_gpus_per_node

    @property
    def uses_ray(self) -> bool:
        return self.workers > 1 or self.v1.has_separate_samplers
