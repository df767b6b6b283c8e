import json
import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn

from retrieval.index import build_index

PASSAGES = [
    {"id": "paris", "contents": '"Paris"\nParis is the capital of France.', "url": "wiki/Paris"},
    {"id": "rome", "contents": '"Rome"\nRome is the capital of Italy, and its largest city.'},
    {"id": "lyon", "contents": '"Lyon"\nLyon is a city of France with many running rivers and cafés.'},
    {"id": "milan", "contents": '"Milan"\nMilan is a city of Italy.'},
    {"id": "beijing", "contents": '"首都"\n中华人民共和国的首都是北京市。'},
]


@pytest.fixture(scope="session")
def city_corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("cities") / "corpus.jsonl"
    path.write_text("".join(json.dumps(passage) + "\n" for passage in PASSAGES))
    return path


@pytest.fixture(scope="session")
def city_index(city_corpus):
    build_index(city_corpus, city_corpus.parent / "index")
    return city_corpus.parent / "index"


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
