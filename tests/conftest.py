import os
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import uvicorn
from hypothesis import HealthCheck, settings

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def importable_in_child_processes():
    tests = Path(__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(tests.parent), str(tests)]))
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Real data, which lies beside the checkout and is no part of it."""
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the real data in {path}")
    return path


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random two-layer model that reads bytes."""
    from search_r1.selftest.random_models import save_random_model

    return save_random_model(tmp_path_factory.mktemp("tiny_model"))


@pytest.fixture(scope="session")
def colour_task(tmp_path_factory):
    from search_r1.selftest.colour_task import ColourTask

    return ColourTask(tmp_path_factory.mktemp("colour_task"))


@pytest.fixture(scope="session")
def warm_model(colour_task):
    """A tiny model that writes the tags and is right now and then, so that its groups have mixed rewards."""
    return colour_task.warm_start(seed=0)


@pytest.fixture(scope="session")
def sglang_python(tmp_path_factory):
    """An interpreter in which `sglang.launch_server` is the stand-in."""
    folder = tmp_path_factory.mktemp("sglang_environment")
    (folder / "sglang").mkdir()
    (folder / "sglang" / "launch_server.py").write_text("from support.sglang_stand_in import main\nmain()\n")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}:$PYTHONPATH" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python


@pytest.fixture
def run_app():
    """Start an ASGI app on a free loopback port, and return its base URL."""
    with ExitStack() as cleanup:

        def start(app):
            listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
            server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            cleanup.callback(thread.join)
            cleanup.callback(setattr, server, "should_exit", True)
            while thread.is_alive() and not server.started:
                thread.join(0.005)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        yield start


@pytest.fixture
def dead_address():
    """The base URL of a port that this test holds and nobody listens on."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def run(colour_task, warm_model, tmp_path):
    """Train for a few small steps on the tiny task, and return the run's folder."""
    from search_r1.selftest.colour_task import RECIPES
    from verl.trainer.main_ppo import train

    from support.runs import configure

    def run(*settings, algorithm="grpo", steps=2, out="run"):
        sizes = ["data.train_batch_size=6", f"trainer.total_training_steps={steps}", "data.val_data_num=7"]
        files = [f"data.val_files={colour_task.held_out}", f"trainer.default_local_dir={tmp_path / out}"]
        train(configure(warm_model, *colour_task.settings(*RECIPES[algorithm], *sizes, *files, *settings)))
        return tmp_path / out

    return run
