import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from retrieval.files import UserError
from retrieval.index import open_index
from retrieval.server import create_app, serve

LAUNCH = ["bash", str(Path(__file__).parents[2] / "retrieval_launch.sh")]
PARIS = {"id": "paris", "contents": '"Paris"\nParis is the capital of France.', "url": "wiki/Paris"}


@pytest.fixture
def http(run_app, city_index):
    with httpx.Client(base_url=run_app(create_app(open_index(city_index), default_topk=2)), trust_env=False) as client:
        yield client


def test_replies_have_search_r1s_shape(http, city_index):
    score = open_index(city_index).search(["Paris"], 1)[0][0].score
    scored = http.post("/retrieve", json={"queries": ["Paris", "zeppelin"], "return_scores": True, "unknown": 1})
    assert scored.json() == {"result": [[{"document": PARIS, "score": score}], []]}
    assert http.post("/retrieve", json={"queries": ["Paris"]}).json() == {"result": [[PARIS]]}
    assert http.post("/retrieve", json={"queries": []}).json() == {"result": []}


def test_a_missing_null_or_zero_topk_means_the_default(http):
    bodies = [{}, {"topk": None}, {"topk": 0}, {"topk": 1}, {"topk": 50}]
    replies = [http.post("/retrieve", json={"queries": ["city"], **body}).json() for body in bodies]
    assert [len(reply["result"][0]) for reply in replies] == [2, 2, 2, 1, 3]


def test_a_malformed_body_gets_422(http):
    bodies = [
        "{",
        "{}",
        '{"queries": [1]}',
        '{"queries": "\\ud800"}',
        '{"queries": [], "topk": -1}',
        '{"queries": NaN}',
    ]
    replies = [http.post("/retrieve", content=body, headers={"Content-Type": "application/json"}) for body in bodies]
    assert [reply.status_code for reply in replies] == [422] * len(bodies)
    assert replies[1].json()["detail"][0]["loc"] == ["body", "queries"]


def test_64_parallel_requests_equal_serial_ones_while_health_answers(run_app, city_index):
    retriever = open_index(city_index)
    search, started, released = retriever.search, threading.Event(), threading.Event()

    def held_search(queries, topk):
        started.set()
        released.wait()
        return search(queries, topk)

    retriever.search = held_search
    queries = ["Paris", "city of Italy", "北京", "capital"] * 16
    with httpx.Client(base_url=run_app(create_app(retriever)), trust_env=False, timeout=30) as http:

        def ask(query):
            return http.post("/retrieve", json={"queries": [query], "return_scores": True}).raise_for_status().json()

        with ThreadPoolExecutor(64) as pool:
            parallel = pool.map(ask, queries)
            try:
                assert started.wait(30)
                health = http.get("/health").json()
            finally:
                released.set()
        assert health == {"status": "ok", "passages": 5, "fingerprint": retriever.fingerprint}
        assert list(parallel) == list(map(ask, queries))


def test_serve_names_a_bad_port_or_topk(city_index):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match=r"is in use.*--port"):
        serve(city_index, port=taken.getsockname()[1])
    with pytest.raises(UserError, match="--port is 70000"):
        serve(city_index, port=70000)
    with pytest.raises(UserError, match="--topk is 0"):
        serve(city_index, port=0, topk=0)


def launch_environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if name not in ("CORPUS", "INDEX_DIR")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**inherited, "VIRTUAL_ENV": sys.prefix, "PATH": path, **settings}


def test_the_launch_script_says_what_to_set(tmp_path):
    result = subprocess.run(LAUNCH, cwd=tmp_path, env=launch_environment(), capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert re.search("Set CORPUS.*INDEX_DIR", result.stderr)


def test_the_launch_script_builds_the_index_and_serves_it(tmp_path, city_corpus):
    environment = launch_environment(CORPUS=str(city_corpus), INDEX_DIR="my index")
    command = [*LAUNCH, "--port", "0", "--topk", "1"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving 5 passages")).split()[-1]
            reply = httpx.post(url, json={"queries": ["capital of France"]}, trust_env=False, timeout=30)
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()
    assert url.startswith("http://127.0.0.1:")
    assert reply.json() == {"result": [[PARIS]]}
    assert len(open_index(tmp_path / "my index")) == 5
