"""Short ways to a configuration, an agent and a run."""

from retrieval.files import read_records
from search_r1.llm_agent.builder import build_agent
from verl.config import load_config
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.preflight import check_inputs
from verl.utils.run_folder import RunFolder

A = "actor_rollout_ref"


def configure(model, *settings):
    """Float32 unless a test says otherwise, whatever this machine is fast at."""
    defaults = {f"{A}.model.path": model, f"{A}.model.dtype": "float32", "trainer.device": "cpu", "trainer.logger": []}
    return load_config(settings, defaults=defaults)


def make_trainer(config, reward_fn=None):
    inputs = check_inputs(config, train=True, validate=bool(config.data.val_files), search=config.do_search)
    return RayPPOTrainer(config, build_agent(inputs, learn=True), RunFolder(config), reward_fn)


def read_rows(path):
    return [record.fields for record in read_records(path)]
