"""The settings of a model that is used and not trained: its own record, under what the user gives."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from verl.config import MODEL_KEY, Config, Trait, has_trait, load_config
from verl.config.values import Mode
from verl.preflight.inputs import RunInputs, check_inputs
from verl.preflight.prompts import settle_prompts
from verl.runs.agent_settings import read_agent_settings, warn_of_another_retriever

_WHY_UNUSED = "nothing is trained, and decoding follows rollout.val_kwargs"


def inference_config(
    model: str,
    index: Path | str | None,
    url: str | None,
    settings: Sequence[str],
    fixed: Mapping[str, Any],
    report: Callable[[str], None],
    unrecorded: Mapping[str, Any] | None = None,
) -> Config:
    """`unrecorded` are the defaults for a model that has no record."""
    fixed = {MODEL_KEY: model, **retriever_keys(index, url), **fixed}
    defaults = read_agent_settings(model) or unrecorded

    def is_unused(key: str) -> bool:
        is_for_scores = "data.val_files" in fixed and has_trait(key, Trait.SCORES_EPISODES)
        return has_trait(key, Trait.RL_ONLY, Trait.TRAINING_ONLY) and not is_for_scores

    return load_config(settings, defaults=defaults, fixed=fixed, report=report, unused=(is_unused, _WHY_UNUSED))


def reach_inputs(config: Config, mode: Mode, validate: bool, follow: bool = False) -> RunInputs:
    inputs = check_inputs(config, train=False, validate=validate, search=mode != "direct", follow=follow)
    if inputs.client:
        warn_of_another_retriever(config, inputs.client.fingerprint)
    return settle_prompts(inputs) if mode == config.mode else inputs  # A baseline has a prompt of its own.


def retriever_keys(index: Path | str | None, url: str | None) -> dict[str, Any]:
    if url:
        return {
            "retriever.url": url,
            "retriever.index": None,
            "retriever.reranker": None,
            "retriever.second_hop": False,
        }
    return {"retriever.index": index} if index else {}
