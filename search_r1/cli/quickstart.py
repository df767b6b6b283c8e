"""From passages and questions to a trained agent, by calling the other commands. A finished stage is not run again."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from data_preprocess.encyclopedia import ExampleFiles, write_encyclopedia
from data_preprocess.prepare import gather
from retrieval.corpus import DEFAULT_CONVERSION, Conversion, read_corpus
from retrieval.files import atomic_directory, require_writable_folder, write_json
from retrieval.rankers.index import build_index
from search_r1.analysis.report.page import write_report
from search_r1.cli import commands
from search_r1.cli.prepare import prepare
from search_r1.cli.quickstart_recipe import RECIPE_FILE, check_folder, recipe
from search_r1.cli.quickstart_searcher import quickstart_searcher
from search_r1.cli.quickstart_summary import print_summary
from verl.config import MODEL_KEY, load_config
from verl.config.sources import as_overrides
from verl.config.values import Mode
from verl.console import say
from verl.data.dataset import QuestionReader
from verl.data.overlap import without_overlap
from verl.data.question_sources import are_the_same, question_files
from verl.errors import UserError
from verl.hub import locate_model
from verl.preflight.methods import check_methods
from verl.runs.inheriting import training_config
from verl.runs.saved_episodes import SUMMARY
from verl.trainer import main_ppo

_EPISODE_TOKENS = {"encyclopedia": 130, "real text": 300}  # typical, after the instructions


def quickstart(
    out: Path,
    corpus: Path | None,
    questions: Path | None,
    val_questions: Path | None,
    model: str,
    settings: Sequence[str],
    writer: str | None = None,
    passage_words: int = DEFAULT_CONVERSION.passage_words,
    overlap_words: int = DEFAULT_CONVERSION.overlap_words,
    ocr: bool = False,
) -> None:
    given = [file for file in (corpus, questions, val_questions) if file]
    conversion = Conversion(passage_words, overlap_words, ocr)
    if not corpus and (given or writer or conversion != DEFAULT_CONVERSION):
        raise UserError("name your documents with --corpus, or give only --out and --model for the built-in data")
    if corpus and len(given) < 3:
        return quickstart_searcher(out, corpus, conversion, questions or val_questions, model, writer, settings)
    if writer:
        raise UserError("with --questions and --val-questions, nothing is written: leave out --writer, or one of them")
    values = recipe(out, bool(given), settings)
    load_config(settings, defaults=values, report=say)  # only the user's own keys get a note
    settings = [*as_overrides(values), *settings]
    config = load_config(settings, fixed={MODEL_KEY: model})
    check_methods(config)
    locate_model(model)
    require_writable_folder(out)
    if given:
        next(read_corpus(given[0], conversion))
        train, val = question_files(given[1], "train"), question_files(given[2], "test")
        reader = QuestionReader(config.data.prompt_key, skips_incomplete_rows=True)
        for_training, for_validation = (gather(each, reader, report=_discard) for each in (train, val))
        if not are_the_same(train, val) and not (out / RECIPE_FILE).exists():
            without_overlap(for_training, for_validation, _discard)  # raises if none would be left
    saved_recipe = check_folder(out, config, given)

    from search_r1.cli.time_estimate import estimate_minutes

    minutes = estimate_minutes(config, _EPISODE_TOKENS["real text" if given else "encyclopedia"])
    say(f"This should take about {minutes} min here, downloads aside. If you stop it, the same command resumes.")
    write_json(out / RECIPE_FILE, saved_recipe)
    files = ExampleFiles(*given) if given else _encyclopedia(out / "data")
    with redirect_stdout(sys.stderr):  # the stages' own results are progress here
        _run_stages(out, files, conversion, model, settings)
    print_summary(out, out / "data" / "val.parquet", write_report([out]))


def _encyclopedia(folder: Path) -> ExampleFiles:
    """Files that are there stay, since a later release may invent other questions than the finished stages saw."""
    files = ExampleFiles.inside(folder)
    return files if all(file.exists() for file in files) else write_encyclopedia(folder)


def _run_stages(out: Path, files: ExampleFiles, conversion: Conversion, model: str, settings: Sequence[str]) -> None:
    index = out / "index"
    train = out / "data" / "train.parquet"
    val = out / "data" / "val.parquet"
    warm, final = out / "warm_start", out / "model"
    build_index(files.corpus, index, conversion=conversion)
    if not (warm.exists() and train.exists() and val.exists()):  # finished stages keep the questions that they saw
        prepare([str(files.train)], train, "train", settings, _discard, val_files=[str(files.val)])
        prepare([str(files.val)], val, "test", settings, _discard)
    settings = [*settings, "data.prompt_key=prompt"]  # where prepare has put it

    def evaluate(name: str, model: Path, mode: Mode) -> None:
        if not (out / "eval" / name / SUMMARY).exists():
            commands.evaluate(
                str(model), val, out / "eval" / name, index, mode=mode, settings=settings, report=_discard
            )

    if not warm.exists():
        commands.warm_start(model, train, warm, index, settings=settings, report=_discard)
    evaluate("warm_start", warm, "search")
    if not final.exists():  # It appears whole, and marks the stage as finished.
        paths = {"data.train_files": [train], "retriever.index": index, "trainer.default_local_dir": out / "run"}
        main_ppo.train(training_config(settings, fixed={MODEL_KEY: warm, **paths}))
        with atomic_directory(final) as draft:
            shutil.copytree(locate_model(out / "run"), draft, dirs_exist_ok=True)
    evaluate("rl", final, "search")
    evaluate("direct", final, "direct")


def _discard(note: str) -> None:
    """Every stage gets all the settings, so each would list the others' as unused."""
