"""Train with PPO or GRPO: python -m verl.trainer.main_ppo key=value ...

Every key and its default is in verl/trainer/config/ppo_trainer.yaml. For example:

    python -m verl.trainer.main_ppo data.train_files=train.parquet retriever.index=my_index
"""

import sys
from collections.abc import Sequence

from retrieval.files import exit_on_user_error
from verl.config import Config, load_config
from verl.utils.console import say
from verl.utils.hub import locate_model
from verl.utils.preflight import RunInputs, check_inputs
from verl.utils.run_folder import RunFolder


def check_run(config: Config) -> tuple[RunInputs, RunFolder]:
    folder, val_only = RunFolder(config), config.trainer.val_only
    if config.uses_critic and not val_only:
        locate_model(config.critic.model.path)
    validate = val_only or bool(config.data.val_files)
    return check_inputs(config, train=not val_only, validate=validate, search=config.do_search), folder


def train(config: Config) -> None:
    inputs, folder = check_run(config)

    # torch takes seconds to import, so mistakes come first.
    from search_r1.llm_agent.builder import running_agent
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    with running_agent(inputs, learn=not config.trainer.val_only) as agent:
        RayPPOTrainer(config, agent, folder).fit()


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return
    with exit_on_user_error():
        train(load_config(arguments, report=say))


if __name__ == "__main__":
    main()
