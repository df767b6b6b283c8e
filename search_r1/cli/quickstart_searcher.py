"""From documents alone to a trained searcher, by calling the other commands. A finished stage is not run again."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, cast

from data_preprocess.prepare import gather
from retrieval.corpus import Conversion, read_corpus
from retrieval.files import read_versioned_json, require_writable_folder, write_json
from retrieval.rankers.index import build_index, open_index
from search_r1.analysis.report.page import write_report
from search_r1.cli import commands, questions
from search_r1.cli.prepare import prepare
from search_r1.cli.quickstart_recipe import FORMAT_VERSION, RECIPE_FILE, check_folder
from search_r1.cli.quickstart_verdict import print_verdict
from verl.config import MODEL_KEY, Config, load_config
from verl.config.loader import flat_settings
from verl.config.sources import as_overrides
from verl.console import say
from verl.data.dataset import QuestionReader
from verl.data.question_sources import question_files
from verl.errors import UserError
from verl.hub import is_url, locate_model
from verl.preflight.methods import check_methods
from verl.runs.saved_episodes import SUMMARY

# Writing stops by the clock and the other stages by their counts, so that all fit 90 minutes on two cores.
# There is no RL: in equal time it has not beaten supervision.
_RECIPE = {
    "writer.count": 750,
    "writer.minutes": 30,
    "writer.val_share": 0.2,
    "warm_start.demonstrations": 600,
    "data.val_data_num": 150,
}
_EPISODE_TOKENS = 250
_MAY_CHANGE = ("reader.max_tokens", "reader.served_name")  # Only the last stage shows that one of these is needed.


def quickstart_searcher(
    out: Path,
    corpus: Path,
    conversion: Conversion,
    test: Path | None,
    model: str,
    writer: str | None,
    settings: Sequence[str],
) -> None:
    """`test` holds the user's own questions. Without it, written ones from other documents are held out."""
    index, train, val = out / "index", out / "data" / "train.jsonl", out / "data" / "val.jsonl"
    fixed = {MODEL_KEY: model, "agent.searcher": True} | ({"writer.model": writer} if writer else {})
    values = _recipe(out, settings)
    config = load_config(settings, defaults=values, fixed=fixed, report=say)
    _check_inputs(out, corpus, conversion, test, config)
    record = check_folder(out, config, [corpus, *filter(None, [test])])
    if not train.exists():  # Nothing depends on the settings yet, so another writer may be tried in this folder.
        _write_record(out, {"agent.searcher": True})
    with redirect_stdout(sys.stderr):  # the stages' own results are progress here
        build_index(corpus, index, conversion=conversion)
        if other_models := _for_its_language(index, config):
            values |= other_models
            config = load_config(settings, defaults=values, fixed=fixed)
            record = check_folder(out, config, [corpus, *filter(None, [test])])
        _say_how_long(config)
        settings = [*as_overrides(values), *settings]
        if not train.exists():
            if test:
                prepare([str(test)], val, "test", settings, _discard)
            questions.questions(index, train, writer, None, None if test else val, settings, _discard)
        made_from = cast(dict[str, Any], record["made_from"])
        _write_record(out, {key: value for key, value in made_from.items() if key not in _MAY_CHANGE})
        _train_and_score(out, model, [*settings, "data.prompt_key=prompt"])
    print_verdict(out, config, bool(test), write_report([out]))


def _recipe(out: Path, settings: Sequence[str]) -> dict[str, Any]:
    """The recipe's keys, as they resolve under the user's `settings`. A folder that was begun keeps its own values."""
    defaults, preset = (flat_settings(load_config(each)) for each in ([], ["--config-name=searcher"]))
    values = {key: value for key, value in preset.items() if value != defaults[key] and key != MODEL_KEY} | _RECIPE
    resolved = flat_settings(load_config(settings, defaults=values))
    before = read_versioned_json(out / RECIPE_FILE, FORMAT_VERSION)["made_from"] if (out / RECIPE_FILE).exists() else {}
    return {key: before.get(key, resolved[key]) for key in (*values, "baselines.reranker")}


def _write_record(out: Path, made_from: dict[str, Any]) -> None:
    write_json(out / RECIPE_FILE, {"format_version": FORMAT_VERSION, "made_from": made_from})


def _check_inputs(out: Path, corpus: Path, conversion: Conversion, test: Path | None, config: Config) -> None:
    check_methods(config)
    if not (config.reader.model and config.baselines.enable):
        raise UserError("the quick start's table needs reader.model and baselines.enable: leave them as they are")
    for name in (config.actor_rollout_ref.model.path, config.writer.model, config.reader.model):
        if name and not is_url(name):
            locate_model(name)
    require_writable_folder(out)
    if corpus.is_dir() and out.resolve().is_relative_to(corpus.resolve()):
        raise UserError(f"{out} is inside {corpus}, and would be indexed with it: choose another --out")
    next(read_corpus(corpus, conversion))
    if test:
        reader = QuestionReader(config.data.prompt_key, skips_incomplete_rows=True)
        gather(question_files(test, "test"), reader, report=_discard)


def _for_its_language(index: Path, config: Config) -> dict[str, Any]:
    """The usual reader and reranker know English alone."""
    languages = questions.languages_of(open_index(index), index)
    if languages == ["English"]:
        return {}
    writer = config.writer.model or questions.default_writer(languages)
    return {"reader.model": writer, "reader.served_name": config.writer.served_name, "baselines.reranker": None}


def _say_how_long(config: Config) -> None:
    from search_r1.cli.time_estimate import estimate_minutes

    writing = f"up to {config.writer.minutes:g} min" if config.writer.minutes else "some time"
    minutes = estimate_minutes(config, _EPISODE_TOKENS, reinforces=False)
    say(
        f"This should take {writing} to write questions, and about {minutes} min to train and score, downloads aside. "
        "If you stop it, the same command resumes."
    )


def _train_and_score(out: Path, model: str, settings: Sequence[str]) -> None:
    index, train, val = out / "index", out / "data" / "train.jsonl", out / "data" / "val.jsonl"
    final, scores = out / "model", out / "eval" / "searcher"
    if not final.exists():
        own = [*settings, *as_overrides({"data.val_files": [str(val)]})]  # They are only kept out of its questions.
        commands.warm_start(model, train, final, index, settings=own, report=_discard)
    if not (scores / SUMMARY).exists():
        own = [*settings, *as_overrides({"reader.cache": str(out / "eval" / "replies.sqlite")})]
        commands.evaluate(str(final), val, scores, index, settings=own, report=_discard)


def _discard(note: str) -> None:
    """Every stage gets all the settings, so each would list the others' as unused."""
