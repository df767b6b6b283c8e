"""A mistake gets one line and exit status 2. Torch is not even imported, so it comes within seconds."""

import subprocess
import sys

import pytest

from search_r1.cli.main import main

WITHOUT_TORCH = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module(sys.argv.pop(1), run_name='__main__')"


def refusal(module, *arguments, cwd):
    command = [sys.executable, "-c", WITHOUT_TORCH, module, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=60)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert list(cwd.iterdir()) == []
    return line


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train_files=absent.parquet", "absent.parquet does not exist"),
        ("retriever.top_k=3", "did you mean retriever.topk"),
        ("retriever.index=null", "retrieval_launch.sh"),
        ("retriever.index=absent", "search-r1 index"),
        ("data.max_obs_length=500", "raise data.max_prompt_length"),
        ("actor_rollout_ref.model.path=./absent", "absent does not exist"),
    ],
)
def test_training(colour_task, dead_address, tmp_path, setting, message):
    settings = colour_task.settings(f"retriever.url={dead_address}/retrieve", setting)
    settings = [item for item in settings if "retriever.url" not in item or setting == "retriever.index=null"]
    assert message in refusal("verl.trainer.main_ppo", *settings, cwd=tmp_path)


@pytest.mark.parametrize("command", ["eval", "warm-start"])
def test_other_commands_check_the_retriever_first(colour_task, tiny_model, dead_address, tmp_path, command):
    arguments = ["--model", tiny_model, "--questions", colour_task.held_out, "--url", dead_address, "--out", "out"]
    assert "cannot be reached" in refusal("search_r1.cli", command, *arguments, cwd=tmp_path)


def test_the_quick_start_checks_its_files_first(colour_task, tmp_path):
    files = ["--corpus", "absent.jsonl", "--questions", colour_task.train, "--val-questions", colour_task.held_out]
    assert "absent.jsonl" in refusal("search_r1.cli", "quickstart", "--out", "out", *files, cwd=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [(["data.max_start_length=20"], "raise data.max_start_length"), (["data.max_prompt_length=60"], "no room")],
)
def test_prompts_are_measured_before_the_weights_load(colour_task, tiny_model, tmp_path, capsys, settings, message):
    for file in tiny_model.iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / file.name).write_bytes(file.read_bytes())
    paths = [f"actor_rollout_ref.model.path={tmp_path}", f"trainer.default_local_dir={tmp_path / 'run'}"]
    with pytest.raises(SystemExit, match="2"):
        main(["train", *colour_task.settings(*paths, *settings)])
    assert message in capsys.readouterr().err
