"""The quick start's settings, and the record of them that keeps a folder's stages from being mixed with another's."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from retrieval.corpus import corpus_digest
from retrieval.files import read_versioned_json
from verl.config import Config, load_config
from verl.config.loader import flat_settings
from verl.config.precedence import RUN_LENGTH_KEYS
from verl.errors import UserError

FORMAT_VERSION = 2  # version 1 did not inherit the warm start's settings
RECIPE_FILE = "quickstart.json"

_GROUP_SIZE = "actor_rollout_ref.rollout.n_agent"
# Random queries hold no solution, so whatever the searches gain is RL's own.
_ALWAYS = {"warm_start.queries": "random", "data.val_data_num": 150, _GROUP_SIZE: 1, "trainer.inherit_settings": True}
_ON_THE_ENCYCLOPEDIA = {
    "retriever.require_names": True,  # so small a model cannot soon learn that a passage is about another name
    # With fewer demonstrations and no warm-up, the model stops making second searches early in RL.
    "warm_start.demonstrations": 128,
    "actor_rollout_ref.actor.optim.lr_warmup_steps": 3,
    "trainer.total_training_steps": 20,
}
_ON_REAL_TEXT = {
    "warm_start.demonstrations": 96,
    "data.max_response_length": 96,  # a first query repeats the question, which may be long
    "trainer.total_training_steps": None,
    "trainer.total_training_minutes": 20,
    "trainer.total_epochs": 5,
}
_WHOLE_EPISODES = {"algorithm.branching.candidates": 1, _GROUP_SIZE: 5}


def recipe(out: Path, has_own_files: bool, settings: Sequence[str]) -> dict[str, Any]:
    """The recipe's keys, as they resolve under the user's `settings`. A folder that was begun keeps its own values."""
    defaults, preset = (flat_settings(load_config(each)) for each in ([], ["--config-name=small_model"]))
    values = {key: value for key, value in preset.items() if value != defaults[key]}
    values |= _ALWAYS | (_ON_REAL_TEXT if has_own_files else _ON_THE_ENCYCLOPEDIA)
    if (out / RECIPE_FILE).exists():
        before = _made_from(out)
        return {key: before[key] for key in (*values, *RUN_LENGTH_KEYS) if key in before}
    config = load_config(settings, defaults=values)
    if config.branching_conflict or not config.branches:
        values |= _WHOLE_EPISODES
    resolved = flat_settings(load_config(settings, defaults=values))
    return {key: resolved[key] for key in values}


def check_folder(out: Path, config: Config, files: Sequence[Path]) -> dict[str, object]:
    """What this quick start is made from. A folder made from anything else is refused, since its stages are reused."""
    made_from = json.loads(json.dumps(flat_settings(config)))
    before = _made_from(out) if (out / RECIPE_FILE).exists() else {}
    recorded = before.get("the data", ())
    made_from["the data"] = [corpus_digest(file, recorded) if file.exists() else str(file) for file in files]
    if (out / RECIPE_FILE).exists():
        if changed := [key for key in before if before[key] != made_from.get(key, before[key])]:
            raise UserError(f"{out} holds a quick start that differs in {changed[0]}: choose another --out")
    elif taken := [name for name in ("index", "run", "model", "warm_start", "eval", "data") if (out / name).exists()]:
        raise UserError(f"{out} already holds {taken[0]}/, which the quick start would write: choose another --out")
    return {"format_version": FORMAT_VERSION, "made_from": made_from}


def _made_from(out: Path) -> dict[str, Any]:
    return dict(read_versioned_json(out / RECIPE_FILE, FORMAT_VERSION)["made_from"])
