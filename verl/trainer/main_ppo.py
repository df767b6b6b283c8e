"""Train with PPO or GRPO: python -m verl.trainer.main_ppo key=value ...

Every key and its default is in verl/trainer/config/ppo_trainer.yaml. For example:

    python -m verl.trainer.main_ppo data.train_files=train.parquet retriever.index=my_index
"""

import sys
from collections.abc import Sequence

from retrieval.files import exit_on_user_error
from verl.config import Config, load_config
from verl.trainer.ppo.curriculum import Curriculum
from verl.utils.console import say
from verl.utils.hub import locate_critic, locate_model
from verl.utils.preflight import RunInputs, check_inputs, require_bare_questions
from verl.utils.reward_score.custom import CustomScorer
from verl.utils.run_folder import RunFolder
from verl.utils.tracking import check_loggers


def check_run(config: Config) -> tuple[RunInputs, RunFolder]:
    folder, val_only = RunFolder(config), config.trainer.val_only
    check_loggers(config.trainer.logger)
    if config.uses_critic and not val_only:
        path = config.critic.model.path
        if locate_critic(path) != locate_model(path):
            say(f"the critic starts from {locate_critic(path)}")
    if "custom" in config.scorers.values():
        CustomScorer(config.custom_reward_function)
    validate = val_only or bool(config.data.val_files)
    inputs = check_inputs(config, train=not val_only, validate=validate, search=config.do_search)
    Curriculum(config, inputs.train_questions)
    if config.uses_seper:
        require_bare_questions(
            [each for each in inputs.train_questions if config.scorer_of(each.data_source) == "seper"], "SePer"
        )
    sources = {each.data_source.removeprefix("searchR1_") for each in (*inputs.train_questions, *inputs.val_questions)}
    if absent := [name for name in config.scorers if name.removeprefix("searchR1_") not in {"default", *sources}]:
        say(f"no effect (no question has that data_source): reward_model.scorers.{absent[0]}")
    return inputs, folder


def train(config: Config) -> None:
    inputs, folder = check_run(config)

    # torch takes seconds to import, so mistakes come first.
    from search_r1.llm_agent.builder import running_agent
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer
    from verl.workers.belief import seper_model_configs

    seper_model_configs(config)
    with folder.claimed(), running_agent(inputs, learn=not config.trainer.val_only) as agent:
        RayPPOTrainer(config, agent, folder).fit()


def main(arguments: Sequence[str] | None = None, scorer: str | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    with exit_on_user_error():
        train(load_config(arguments, report=say, scorer=scorer))


if __name__ == "__main__":
    main()
