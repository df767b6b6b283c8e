"""The report in a browser, on real runs of a tiny model. Made-up episodes stand in only for awkward text and sizes."""

import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from retrieval.files import write_jsonl
from search_r1.analysis.causes import CAUSES
from search_r1.analysis.comparison import compare_sides
from search_r1.analysis.evaluation import save_evaluation
from search_r1.analysis.report import sample
from search_r1.analysis.report.page import report_data
from search_r1.analysis.report.watch import create_app
from search_r1.cli.main import main
from search_r1.selftest.colour_task import RECIPES
from verl.config import load_config
from verl.config.loader import flat_settings
from verl.episodes.saved_form import episode_to_json
from verl.runs.saved_episodes import step_file, step_files
from verl.utils.reward_score.abstaining import ABSTENTION

from support.reports import chromium, episode, in_a_thread, page_in, write_run
from support.runs import A, read_rows
from support.serving import wait_for

SLY = '<script>document.title = "owned"</script><!-- <img src=x onerror=alert(1)> {{data}} 法国的首都是Paris。Parisé'
QUESTIONS = 40
FIRST_CHART = "$('#training .grid > *').plot"


@pytest.fixture(scope="module")
def train(colour_task, warm_model):
    def train(algorithm, out, *settings):
        small = f"""{A}.model.path={warm_model} {A}.model.dtype=float32 data.val_files={colour_task.held_out}
            data.train_batch_size=4 data.val_data_num={QUESTIONS} trainer.total_training_steps=2 trainer.logger=[]
            trainer.val_before_train=true trainer.default_local_dir={out}""".split()
        in_a_thread(main, ["train", *colour_task.settings(*RECIPES[algorithm], *small, *settings)])
        return out

    return train


@pytest.fixture(scope="module")
def branching(train, tmp_path_factory):
    return train("branching", tmp_path_factory.mktemp("branching") / "run", f"{A}.actor.optim.lr=2e-3")


@pytest.fixture(scope="module")
def sweep(train, tmp_path_factory):
    """Two seeds of a gentle rate, and two of one that wrecks the model."""
    swept = "--multirun", f"{A}.actor.optim.lr=1e-4,0.05", "trainer.seed=0,1"
    has_the_remedy = CAUSES["format"].override.split()
    return train("grpo", tmp_path_factory.mktemp("sweep"), *swept, *has_the_remedy)


@pytest.fixture(scope="module")
def browser(warm_model, searcher):
    """The models come first, since training them starts event loops."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with page_in(browser) as page:
        yield page


def open_report(page, out, *folders):
    main(["report", *map(str, folders), "--out", str(out / "report.html")])
    page.goto((out / "report.html").as_uri())
    return page.locator("#verdict p").all_inner_texts()


def choose(page, **choices):
    for name, value in choices.items():
        page.select_option(f"#{name}", str(value))
    return int(page.inner_text("#count").split()[0])


def in_words(result):
    return (
        f"{100 * result['difference']:+.1f} points, with {len(result['gained'])} gained and {len(result['lost'])} lost"
    )


def test_the_verdict_leads_with_the_change_from_the_start_and_ranks_only_on_the_same_questions(
    page, searcher, warm_model, colour_task, tmp_path
):
    held_out, other = colour_task.held_out, colour_task.train
    for name, model, questions in [
        ("start", warm_model, held_out),
        ("rl", searcher, held_out),
        ("others", searcher, other),
    ]:
        files = "--questions", questions, "--index", colour_task.index, "--out", tmp_path / "eval" / name
        arguments = "eval", "--model", model, *files, "--limit", QUESTIONS, *colour_task.settings()
        in_a_thread(main, list(map(str, arguments)))
    (result,) = compare_sides([tmp_path / "eval" / "start", tmp_path / "eval" / "rl"])
    run = searcher.rpartition("/")[0]

    lead, *others = open_report(page, tmp_path, run, tmp_path / "eval")
    assert lead.startswith(f"RL helped. On the same {QUESTIONS} questions") and in_words(result) in lead
    assert f"from {result['first']:.1%} (eval/start) to {result['second']:.1%} (eval/rl)" in lead
    ranking, apart = sorted(each for each in others if each.startswith(f"On {QUESTIONS} questions"))
    assert "eval/rl is the best" in ranking and f"eval/start scores {result['first']:.1%}" in ranking
    assert "eval/others" not in ranking and "eval/others scores" in apart and "best" not in apart
    assert choose(page, move="gained") == len(result["gained"])
    assert open_report(page, tmp_path, run)[0].startswith("Whether RL helped is not known.")


def test_a_validated_branching_run_shows_its_training_and_what_it_gained_and_lost(page, branching, tmp_path):
    (result,) = compare_sides([step_file(branching, "val", 0), step_file(branching, "val", 2)])
    verdict = open_report(page, tmp_path, branching)
    assert in_words(result) in verdict[0]
    assert f"Validation went from {result['first']:.1%} at step 0 to {result['second']:.1%} at step 2." in verdict[1]

    assert choose(page, split="training") == sum(len(read_rows(each)) for each in step_files(branching, "train"))
    page.fill("#text", "(continued)")
    page.click("#list summary")
    assert "(continued)" in page.inner_text("[data-author=branches]")
    assert page.inner_text("#list .where") == "run, training, step 2"
    page.fill("#text", "")

    wrong = choose(page, split="validation", step=2, cause="wrong")
    assert wrong == round(QUESTIONS * (1 - result["second"])) > 0
    for move in ("gained", "lost"):
        assert choose(page, step="", cause="", move=move) > 0
        assert page.locator("#list .question").all_inner_texts() == [each["question"] for each in result[move]]

    page.click("#list summary")
    page.click("text=The same question elsewhere (1)")
    assert page.locator("#list .question").all_inner_texts() == [result["lost"][0]["question"]] * 2
    assert page.locator("#list .where").all_inner_texts() == [f"run, validation, step {step}" for step in (2, 0)]
    assert page.locator("#list details").last.locator(".badge").all_inner_texts() == ["Right"]
    page.click("#back")
    assert page.locator("#list details").count() == len(result["lost"])


@pytest.mark.slow
def test_each_group_of_a_sweep_gets_its_own_verdict_and_no_advice_that_it_follows(page, sweep, tmp_path):
    gentle, wrecked, *others = open_report(page, tmp_path, sweep)
    assert wrecked.startswith("lr=0.05 (2 seeds): RL did harm in 2 of 2 seeds.") and "did harm" not in gentle
    for seed in (0, 1):
        run = sweep / f"lr=0.05,seed={seed}"
        (result,) = compare_sides([step_file(run, "val", 0), step_file(run, "val", 2)])
        assert f"seed {seed} went from {result['first']:.1%} (step 0)" in wrecked and in_words(result) in wrecked
    usual, broken = (each for each in others if "commonest failure" in each)
    assert "Broken format" not in usual and "lr=0.05" not in usual
    assert broken.startswith("“Broken format” is the commonest failure of lr=0.05 (2 seeds) at step 2")
    assert "structure_format_score" not in page.text_content("main") and "Reward well-formed" not in broken


@pytest.mark.slow
def test_seeds_have_their_own_lines_and_their_mean_ends_where_one_does(page, sweep, tmp_path):
    runs = [shutil.copytree(each, tmp_path / "sweep" / each.name) for each in sorted(sweep.glob("lr=0.0001*"))]
    write_jsonl(runs[1] / "metrics.jsonl", read_rows(runs[1] / "metrics.jsonl")[:-1])
    first, second = ([row["critic/score/mean"] for row in read_rows(run / "metrics.jsonl")[1:]] for run in runs)
    open_report(page, tmp_path, tmp_path / "sweep")
    steps, mean, _, _, *seeds = page.evaluate(f"{FIRST_CHART}.data")
    assert steps == [1, 2] and mean == [pytest.approx((first[0] + second[0]) / 2, abs=1e-4), None]
    assert seeds == [pytest.approx(first, abs=1e-4), pytest.approx([*second, None], abs=1e-4)]
    legend = page.locator("#training .u-legend").first.locator(".u-series:visible")
    assert legend.locator(".u-label").all_inner_texts()[1:] == ["lr=0.0001 (2 seeds)", "seed 0", "seed 1"]
    looks = legend.locator(".u-marker").evaluate_all("(all) => all.map((each) => each.style.background)")
    assert len(set(filter(None, looks))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("width", [1920, 375])
def test_tables_are_not_clipped_on_a_wide_screen_or_squeezed_on_any(browser, sweep, tmp_path, width):
    sources = [f"encyclopedia_{hops}_hop_questions" for hops in range(7)]
    for mode in ("search", "rag", "direct"):
        made = [episode(number, "Paris", source=source) for number, source in enumerate(sources)]
        made[0].question = replace(made[0].question, golden_answers=(ABSTENTION,))
        save_evaluation(tmp_path / "scores" / f"qwen2.5-3b-instruct-grpo-{mode}", made, {"mode": mode})
    wordy = shutil.copytree(sweep / "lr=0.05,seed=0", tmp_path / "wordy")
    (wordy / "config.yaml").write_text((wordy / "config.yaml").read_text().replace("{question}", "Say it. " * 200))
    with page_in(browser, width) as page:
        open_report(page, tmp_path, sweep, wordy, tmp_path / "scores")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert all(source in page.inner_text("#scores") for source in [*sources, "abstained"])
        hidden = page.locator(".scroll").evaluate_all("(all) => all.map((each) => each.scrollWidth - each.clientWidth)")
        assert len(hidden) == 3 and any(hidden) == (width == 375)
        for text, most_lines in [(f"{A}.actor.optim.lr", 2), ("0.0001", 1)]:
            cell = page.locator("#differences td > div").get_by_text(text, exact=True)
            assert cell.bounding_box()["height"] < 24 * most_lines


def test_a_live_page_is_updated_under_a_filter_and_an_open_episode(page, train, branching, run_app, tmp_path):
    run = shutil.copytree(branching, tmp_path / "run")
    page.goto(run_app(create_app([run])))
    page.evaluate(f"window.firstChart = {FIRST_CHART}")
    before = choose(page, split="validation", cause="wrong")
    page.locator("#list summary").nth(20).click()
    opened = page.locator("#list [open]")
    expect(opened).to_contain_text("gold:")
    page.evaluate("getSelection().selectAllChildren($('#list [open] .part'))")
    text, top, selected = opened.locator(".part").all_inner_texts(), opened.bounding_box()["y"], "`${getSelection()}`"

    train("branching", run, f"{A}.actor.optim.lr=2e-3", "trainer.total_training_steps=3", "trainer.resume_mode=auto")
    page.wait_for_selector("#verdict >> text=(step 3)")
    # A step's validation is saved before its metrics, so the chart may come one update later.
    wait_for(lambda: page.evaluate(f"{FIRST_CHART}.data[0].includes(3)"))
    assert page.evaluate(f"firstChart === {FIRST_CHART} && firstChart.data[0]") == [1, 2, 3]
    assert int(page.inner_text("#count").split()[0]) > before and page.input_value("#cause") == "wrong"
    assert page.inner_text("#list .where") == "run, validation, step 3"
    assert opened.locator(".part").all_inner_texts() == text and page.evaluate(selected) == text[0]
    assert opened.bounding_box()["y"] == pytest.approx(top, abs=1)


def test_an_open_episode_does_not_creep_over_many_updates(page, branching, tmp_path):
    open_report(page, tmp_path, branching)
    page.locator("#list summary").nth(20).click()
    opened = page.locator("#list [open]")
    expect(opened).to_contain_text("gold:")
    top = opened.bounding_box()["y"]
    for _ in range(20):
        # A line of the verdict is not a whole number of pixels high.
        page.evaluate("data.verdict.push({text: 'One more line.'}), showInPlace()")
        assert opened.bounding_box()["y"] == pytest.approx(top, abs=1)


def test_a_live_page_survives_a_folder_that_is_gone_and_files_that_are_cut(page, branching, run_app, tmp_path):
    root = tmp_path / "root"
    run = shutil.copytree(branching, root / "run")
    save_evaluation(root / "scores", [episode(0, "Paris")], {"mode": "search"})
    page.goto(run_app(create_app([root])))
    verdict = page.inner_text("#verdict")

    root.rename(tmp_path / "away")
    page.wait_for_selector("text=cannot be read just now")
    page.reload()
    assert page.inner_text("#verdict") == verdict
    page.wait_for_selector("#trouble")
    (tmp_path / "away").rename(root)
    page.wait_for_selector("#trouble", state="hidden")

    for file in (step_file(run, "val", 2), run / "metrics.jsonl", root / "scores" / "summary.json"):
        file.write_bytes(file.read_bytes()[:-200])
    page.wait_for_selector("text=summary.json is damaged")
    assert f"On the same {QUESTIONS - 1} questions" in page.inner_text("#verdict")
    assert page.is_visible("#training canvas") and page.is_hidden("#scores")
    save_evaluation(root / "scores", [episode(0, "Paris")], {"mode": "search"})
    page.wait_for_selector("#scores")


@pytest.mark.parametrize("width", [1280, 375])
def test_a_browser_filters_and_opens_an_episode_and_text_stays_text(browser, tmp_path, width):
    episodes = [
        episode(0, "Paris"),
        episode(1, "Lyon", SLY, "popqa", "reasoning"),
        episode(2, "Lyon", cause="reasoning"),
    ]
    for mode, shown in (("search", episodes), ("rag", episodes[2:] + episodes[1:2] + [episode(0, "Nice")])):
        save_evaluation(tmp_path / "eval" / mode, shown, {"mode": mode, "data": ["val"], "count": 3})
    write_run(tmp_path / "run", steps=20, validations=2, episodes=20)
    with page_in(browser, width) as page:
        verdict = " ".join(open_report(page, tmp_path, tmp_path))
        for words in ("33.3% by searching", "0.0% with one fixed", "reward rose", "back at step 10", "kl_loss_coef"):
            assert words in verdict
        assert page.locator("#training canvas").count() == 7 and page.locator("#causes canvas").count() == 1
        assert "update_actor" in page.inner_text("#time") and "RAG" in page.inner_text("#scores")
        assert page.inner_text("#count") == "46 of 46 episodes."
        page.click("#more")
        assert page.locator("#list details").count() == 46

        assert choose(page, origin="eval/search", cause="reasoning") == 2
        choose(page, source="nq")
        assert page.locator("#list summary > *").all_inner_texts() == ["Reasoning error", "Question 2?", "eval/search"]
        choose(page, source="")
        page.fill("#text", "法国")
        page.click("#list summary")
        assert page.inner_text("[data-author=retrieved]") == SLY
        assert page.locator("[data-author=model]").all_inner_texts() == [
            "<search> capital </search>",
            "<answer> Lyon </answer>",
        ]
        assert page.locator("mark").all_inner_texts() == ["Paris"]
        assert page.title().startswith("Search-R1")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_runs_overlay_while_one_is_in_progress_and_a_sample_says_so(page, branching, tmp_path, monkeypatch):
    live = write_run(tmp_path / "live", steps=10, validations=1, episodes=200)
    with (live / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "actor/grad_norm": NaN, "kl_divergence": Infinity}\n{"step": 12, "cri')
    monkeypatch.setattr(sample, "_EPISODE_BYTES", 100_000)
    open_report(page, tmp_path, branching, live)
    assert page.locator("#training .u-legend").first.locator(".u-label").all_inner_texts() == ["step", "run", "live"]
    saved = 200 + sum(len(read_rows(each)) for each in step_files(branching))
    assert f"random sample of the {saved}" in page.inner_text("#count")


def test_a_watched_page_follows_its_run_and_draws_flat_and_tiny_curves_legibly(page, run_app, tmp_path):
    def log(steps):
        write_jsonl(
            tmp_path / "metrics.jsonl",
            [{"step": step, "critic/score/mean": 0, "kl_divergence": step * 1.25e-6} for step in range(1, steps + 1)],
        )

    log(6)
    (tmp_path / "unfinished.txt").touch()
    page.goto(run_app(create_app([tmp_path])))
    assert "unfinished: it is still running, or was stopped, after step 6" in page.inner_text("#verdict")
    plots = "[...document.querySelectorAll('#training .grid > *')].map((each) => each.plot)"
    assert page.evaluate(f"{plots}[0].scales.y.max") == 1
    assert page.evaluate(f"(plot => plot.bbox.left > 15 + plot.ctx.measureText('0.000008').width)({plots}[1])")
    page.evaluate(f"{plots}[1].setScale('x', {{min: 2, max: 4}})")
    (tmp_path / "unfinished.txt").unlink()
    log(9)
    page.wait_for_selector("text=In the 9 steps")
    assert "unfinished" not in page.inner_text("#verdict")
    assert page.evaluate(f"{plots}.map((plot) => plot.scales.x.max)") == [9, 4]


def test_a_sample_of_a_long_run_follows_the_same_questions_and_has_its_last_step(tmp_path, monkeypatch):
    write_run(tmp_path, steps=4, validations=4, episodes=50)
    for step in range(1, 71):
        write_jsonl(step_file(tmp_path, "train", step), [episode_to_json(episode(n, "Lyon"), step) for n in range(9)])
    monkeypatch.setattr(sample, "_MOST_EPISODES", 80)
    asked = {}
    for each in report_data([tmp_path])["episodes"]:
        asked.setdefault(each["split"], {}).setdefault(each["step"], []).append(each["question"])
    assert list(asked["training"]) == [70, *range(69, 0, -4)]
    assert asked["validation"][1] == asked["validation"][4] and len(asked["validation"][1]) == 10


@pytest.mark.parametrize(
    ("cause", "settings", "left"),
    [
        ("reasoning", f"{A}.actor.use_kl_loss=true {A}.actor.kl_loss_coef=0.05", ""),
        ("reasoning", f"{A}.actor.use_kl_loss=true", "kl_loss_coef"),
        ("poor_query", "--config-name=branching", "reranker"),
        ("too_many_searches", "reward_model.scorers.default=shaped", "extra_search free_searches"),
        ("cut_off", "data.max_obs_length=1200", ""),
    ],
)
def test_a_remedy_leaves_out_what_a_run_has(cause, settings, left):
    override = CAUSES[cause].untried_by([flat_settings(load_config(settings.split()))]).override
    assert re.findall(r"(\w+)=", override) == left.split()


def test_a_folder_with_nothing_to_report_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(tmp_path)])
    assert "holds no metrics.jsonl or summary.json" in capsys.readouterr().err
