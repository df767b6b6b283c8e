"""From passages and questions to a trained agent, by calling the other commands. A finished stage is not run again."""

import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from data_preprocess.encyclopedia import ExampleFiles, write_encyclopedia
from data_preprocess.prepare import gather
from retrieval.corpus import corpus_digest, read_corpus
from retrieval.files import UserError, atomic_directory, read_versioned_json, require_writable_folder, write_json
from retrieval.index import build_index
from search_r1.analysis.report.page import write_report
from search_r1.cli import commands
from search_r1.cli.prepare import prepare
from search_r1.cli.quickstart_summary import print_summary
from verl.config import MODEL_KEY, Config, load_config, resolve_budget
from verl.config.loader import flat_settings
from verl.config.values import Mode
from verl.trainer import main_ppo
from verl.utils.console import say
from verl.utils.dataset import QuestionReader
from verl.utils.hub import locate_model
from verl.utils.question_sources import question_files
from verl.utils.saved_episodes import SUMMARY

FORMAT_VERSION = 1

# GRPO with no KL or entropy term, so that only groups with mixed rewards cost a backward pass.
_RECIPE = """
max_turns=2 retriever.topk=1 data.max_obs_length=220 data.max_response_length=96 data.max_prompt_length=1024
data.train_batch_size=8 data.val_data_num=150 algorithm.adv_estimator=grpo algorithm.kl_ctrl.kl_coef=0
actor_rollout_ref.rollout.n_agent=5 actor_rollout_ref.rollout.top_p=1 actor_rollout_ref.actor.entropy_coeff=0
trainer.val_before_train=false trainer.logger=[]
"""
_ON_THE_ENCYCLOPEDIA = (
    "warm_start.demonstrations=96 trainer.total_training_steps=10 actor_rollout_ref.actor.optim.lr=1e-5"
)
_ON_REAL_TEXT = "warm_start.demonstrations=384 trainer.total_training_steps=10 actor_rollout_ref.actor.optim.lr=3e-6"
_EPISODE_TOKENS = {"encyclopedia": 150, "real text": 240}  # typical, after the instructions


def quickstart(
    out: Path,
    corpus: Path | None,
    questions: Path | None,
    val_questions: Path | None,
    model: str,
    settings: Sequence[str],
) -> None:
    given = [file for file in (corpus, questions, val_questions) if file]
    if len(given) not in (0, 3):
        raise UserError("give --corpus, --questions and --val-questions together, or none for the built-in data")
    load_config(["algorithm.adv_estimator=grpo", *settings], report=say)  # only the user's own keys get a note
    settings = [*_RECIPE.split(), *(_ON_REAL_TEXT if given else _ON_THE_ENCYCLOPEDIA).split(), *settings]
    config = load_config(settings, fixed={MODEL_KEY: model})
    resolve_budget(config)
    locate_model(model)
    require_writable_folder(out)
    if given:
        next(read_corpus(given[0]))
        for name, split in zip(given[1:], ("train", "test"), strict=True):
            reader = QuestionReader(config.data.prompt_key, skips_incomplete_rows=True)
            gather(question_files(name, split), reader, report=_quiet)
    record = _check_folder(out, config, given)

    from search_r1.cli.time_estimate import estimate_minutes

    minutes = estimate_minutes(config, _EPISODE_TOKENS["real text" if given else "encyclopedia"])
    say(f"This should take about {minutes} min here, downloads aside. If you stop it, the same command goes on.")
    write_json(out / "quickstart.json", record)
    files = ExampleFiles(*given) if given else write_encyclopedia(out / "data")
    with redirect_stdout(sys.stderr):  # the stages' own results are progress here
        _run_stages(out, files, model, settings)
    print_summary(out, out / "data" / "val.parquet", write_report([out]))


def _run_stages(out: Path, files: ExampleFiles, model: str, settings: Sequence[str]) -> None:
    index, train, val = out / "index", out / "data" / "train.parquet", out / "data" / "val.parquet"
    warm, final = out / "warm_start", out / "model"
    build_index(files.corpus, index)
    prepare([str(files.train)], train, "train", settings, _quiet)
    prepare([str(files.val)], val, "test", settings, _quiet)
    settings = [*settings, "data.prompt_key=prompt"]  # where prepare has put it

    def evaluate(name: str, model: Path, mode: Mode) -> None:
        if not (out / "eval" / name / SUMMARY).exists():
            commands.evaluate(str(model), val, out / "eval" / name, index, mode=mode, settings=settings, report=_quiet)

    if not warm.exists():
        commands.warm_start(model, train, warm, index, settings=settings, report=_quiet)
    evaluate("warm_start", warm, "search")
    if not final.exists():
        paths = {"data.train_files": [train], "retriever.index": index, "trainer.default_local_dir": out / "run"}
        main_ppo.train(load_config(settings, fixed={MODEL_KEY: warm, **paths}))
        with atomic_directory(final) as draft:
            shutil.copytree(locate_model(out / "run"), draft, dirs_exist_ok=True)
    evaluate("rl", final, "search")
    evaluate("direct", final, "direct")


def _quiet(note: str) -> None:
    """Every stage gets all the settings, so each would list the others' as unused."""


def _check_folder(out: Path, config: Config, files: Sequence[Path]) -> dict[str, object]:
    """What this quick start is made from. A folder made from anything else is refused, since its stages are reused."""
    made_from = json.loads(json.dumps(flat_settings(config)))
    made_from["the data"] = [corpus_digest(file) if file.exists() else str(file) for file in files]
    if (out / "quickstart.json").exists():
        before = read_versioned_json(out / "quickstart.json", FORMAT_VERSION)["made_from"]
        if changed := [key for key in before if before[key] != made_from.get(key, before[key])]:
            raise UserError(f"{out} holds a quick start that differs in {changed[0]}: choose another --out")
    elif taken := [name for name in ("index", "run", "model", "warm_start", "eval", "data") if (out / name).exists()]:
        raise UserError(f"{out} already holds {taken[0]}/, which the quick start would write: choose another --out")
    return {"format_version": FORMAT_VERSION, "made_from": made_from}
