"""Train with PPO or GRPO: python -m verl.trainer.main_ppo key=value ...

Every key and its default is in verl/trainer/config/ppo_trainer.yaml. For example:

    python -m verl.trainer.main_ppo data.train_files=train.parquet retriever.index=my_index
"""

import gc
import io
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stderr
from dataclasses import replace
from pathlib import Path

from verl.config import Config, resolve_budget
from verl.config.budget import last_step
from verl.config.loader import FOLDER
from verl.config.sources import as_overrides
from verl.config.sweep import MULTIRUN_FLAGS, sweep_runs
from verl.console import say
from verl.errors import exit_on_user_error
from verl.hub import locate_critic, locate_model
from verl.preflight.disk import CheckpointCount, check_disk
from verl.preflight.inputs import RunInputs, check_inputs, require_bare_questions
from verl.preflight.methods import check_methods
from verl.preflight.prompts import settle_prompts
from verl.runs.inheriting import training_config
from verl.runs.resuming import checkpoint_to_resume
from verl.runs.run_folder import RunFolder, check_place
from verl.runs.tracking import check_loggers
from verl.trainer.ppo.curriculum import Curriculum
from verl.trainer.searcher_checks import check_searcher_rewards
from verl.utils.reward_manager import longest_response
from verl.utils.reward_score.custom import custom_scorer
from verl.utils.reward_score.judge import check_judge


def check_run(config: Config) -> tuple[RunInputs, RunFolder]:
    """All checks that need no torch. The inputs hold the configuration that the run then has."""
    val_only = config.trainer.val_only
    check_place(Path(config.trainer.default_local_dir).expanduser())
    check_loggers(config.trainer.logger)
    check_methods(config)
    longest_response(config)
    if config.uses_critic and not val_only:
        path = config.critic.model.path
        if locate_critic(path) != locate_model(path):
            say(f"the critic starts from {locate_critic(path)}")
    if "custom" in config.scorers.values():
        custom_scorer(config)
    check_judge(config)
    validate = val_only or bool(config.data.val_files)
    checkpoint = checkpoint_to_resume(config)
    inputs = check_inputs(config, train=not val_only, validate=validate, search=config.do_search, checkpoint=checkpoint)
    inputs = settle_prompts(inputs, checkpoint)
    config = inputs.config
    folder = RunFolder(config)
    folder.take_inputs(inputs.contents)
    check_methods(config, len(inputs.train_questions))
    inputs = replace(inputs, train_questions=check_searcher_rewards(config, inputs.train_questions))
    Curriculum(config, inputs.train_questions)
    if config.uses_seper:
        require_bare_questions(
            [each for each in inputs.train_questions if config.scorer_of(each.data_source) == "seper"], "SePer"
        )
    sources = {each.data_source.removeprefix("searchR1_") for each in (*inputs.train_questions, *inputs.val_questions)}
    if absent := [name for name in config.scorers if name.removeprefix("searchR1_") not in {"default", *sources}]:
        keys = ", ".join(f"reward_model.scorers.{name}" for name in absent)
        say(f"no effect (no question has that data_source): {keys}")
    return inputs, folder


def check_models(inputs: RunInputs, folder: RunFolder) -> tuple[RunInputs, CheckpointCount | None]:
    """The checks that read the models' configurations, and none of their weights."""
    # torch takes seconds to import, so the other mistakes come first.
    from verl.models.flops import load_shape
    from verl.trainer.ppo.updates import load_methods
    from verl.workers.belief import seper_model_configs
    from verl.workers.memory_estimate import checkpoint_bytes
    from verl.workers.starting import fitted_here, within_positions
    from verl.workers.teacher import check_teacher

    seper_model_configs(inputs.config)
    load_methods(inputs.config)
    config = within_positions(inputs.config, with_critic=not inputs.config.trainer.val_only)
    longest_response(config)
    inputs = replace(inputs, config=config)
    if config.trainer.val_only:
        return inputs, None
    check_teacher(config)
    if not config.trainer.uses_ray:
        # A model that is too large for the device is often so for the disk, and another disk would not help.
        with redirect_stderr(io.StringIO()):
            fitted_here(config, resolve_budget(config, len(inputs.train_questions)))
    critic = load_shape(config.critic.model.path) if config.uses_critic else None
    size = checkpoint_bytes(config, load_shape(config.actor_rollout_ref.model.path), critic)
    steps = last_step(config, Curriculum(config, inputs.train_questions).per_epoch)
    return inputs, check_disk(config, folder, steps, size)


def train(config: Config) -> None:
    inputs, folder = check_run(config)
    inputs, _ = check_models(inputs, folder)
    config = inputs.config

    from verl.trainer.parts import TrainerParts, plain_rl
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    running: AbstractContextManager[TrainerParts]
    if config.do_search:
        from search_r1.builder import running_agent

        running = running_agent(inputs, learn=not config.trainer.val_only)
    else:
        running = plain_rl(inputs, learn=not config.trainer.val_only)
    with folder.claimed(), running as parts:
        RayPPOTrainer(config, parts, folder).fit()


def train_from_arguments(arguments: Sequence[str], scorer: str | None = None) -> None:
    if set(MULTIRUN_FLAGS) & set(arguments):
        _train_sweep(arguments, scorer)
    else:
        train(training_config(arguments, report=say, scorer=scorer))


def _train_sweep(arguments: Sequence[str], scorer: str | None) -> None:
    """All runs are checked before the first starts."""
    runs = {}
    for name, own in sweep_runs(arguments).items():
        trainer = training_config(own, scorer=scorer).trainer
        places = {
            FOLDER: Path(trainer.default_local_dir, name),
            "trainer.experiment_name": f"{trainer.experiment_name}/{name}",
        }
        runs[name] = [*own, *as_overrides(places)]

    def configured(own: Sequence[str]) -> Config:
        """The sweep has chosen the folder, and the user has not, so it resumes only the same experiment."""
        config = training_config(own, report=say, scorer=scorer)
        return replace(config, chosen_keys=config.chosen_keys - {FOLDER})

    with redirect_stderr(io.StringIO()):  # Each run gives its warnings when it starts.
        finished = [name for name in runs if check_run(configured(runs[name]))[1].is_finished]

    from verl.trainer.supervisor import Collapse

    collapsed = []
    for number, (name, own) in enumerate(runs.items(), start=1):
        say(f"run {number} of {len(runs)}: {name}" + (" has finished" if name in finished else ""))
        try:
            if name not in finished:
                train(configured(own))
        except Collapse as error:  # That is a result, and the other runs still have theirs to give.
            say(f"error: {error}")
            collapsed.append(name)
        gc.collect()
    if collapsed:
        raise Collapse(f"{len(collapsed)} of {len(runs)} runs have collapsed: {'; '.join(collapsed)}")


def main(arguments: Sequence[str] | None = None, scorer: str | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    with exit_on_user_error():
        train_from_arguments(arguments, scorer)


if __name__ == "__main__":
    main()
