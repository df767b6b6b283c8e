"""The RL stage of both quick starts."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from retrieval.files import atomic_directory
from verl.config import MODEL_KEY
from verl.hub import locate_model
from verl.runs.inheriting import training_config
from verl.trainer import main_ppo


def reinforce(warm: Path, questions: Path, index: Path, run: Path, final: Path, settings: Sequence[str]) -> None:
    """The `final` model appears whole, and marks the stage as finished."""
    if final.exists():
        return
    paths = {"data.train_files": [questions], "retriever.index": index, "trainer.default_local_dir": run}
    main_ppo.train(training_config(settings, fixed={MODEL_KEY: warm, **paths}))
    with atomic_directory(final) as draft:
        shutil.copytree(locate_model(run), draft, dirs_exist_ok=True)
