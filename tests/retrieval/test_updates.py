"""`index` again does only what changed, and a server can follow it."""

import asyncio
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from retrieval.client import connect
from retrieval.corpus.formats import markdown
from retrieval.rankers.encoder import Encoder, EncoderSettings
from retrieval.rankers.index import build_index, open_index
from retrieval.retrieval_server import followed_file

from support.encoders import save_bert
from support.serving import CLI, found_ids, server_process


def write(folder, **texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / f"{name}.md").write_text(text)
    return folder


@pytest.mark.parametrize("faiss_type", ["Flat", "HNSW"])
def test_an_update_does_only_the_changes_and_equals_a_fresh_index(tmp_path, monkeypatch, capsys, faiss_type):
    save_bert(tmp_path / "tiny-e5")
    flags = "hybrid", EncoderSettings.of(str(tmp_path / "tiny-e5")), faiss_type
    docs = write(tmp_path / "docs", b="# B\nw1 w2\n# C\nw3", c="w4 w5", d="# D\nw6\n# E\nw7", e="w8")
    (docs / "f.rst").write_text("w9\n\n.. include:: other\n")
    build_index(docs, tmp_path / "index", *flags)
    write(docs, a="w10 w11", d="# D\nw6\n# E\nw12")
    (docs / "c.md").unlink()
    read, encode, done = markdown.read, Encoder.passages, []
    with monkeypatch.context() as patch:
        patch.setattr(markdown, "read", lambda file: done.append(file.name) or read(file))
        patch.setattr(Encoder, "passages", lambda own, texts: done.extend(texts) or encode(own, texts))
        capsys.readouterr()
        build_index(docs, tmp_path / "index", *flags)
    assert done == ["a.md", "d.md", '"a"\nw10 w11', '"d: E"\nw12']
    said = capsys.readouterr().err
    assert "Added: a.md\nChanged: d.md\nDeleted: c.md\n" in said and "f.rst: what `include`" in said
    build_index(docs, tmp_path / "fresh", *flags)
    updated, fresh = open_index(tmp_path / "index"), open_index(tmp_path / "fresh")
    queries = [f"w{number}" for number in range(1, 13)]
    assert (updated.fingerprint, updated.search(queries, 7)) == (fresh.fingerprint, fresh.search(queries, 7))


def test_nothing_is_taken_from_a_damaged_index(tmp_path):
    build_index(docs := write(tmp_path / "docs", a="A fox.", b="A dog."), tmp_path / "index")
    (tmp_path / "index" / "passages" / "passages.jsonl").write_text("{")
    build_index(write(docs, b="A cat."), tmp_path / "index")
    assert [hits[0].text for hits in open_index(tmp_path / "index").search(["fox", "cat"], 1)] == ["A fox.", "A cat."]


def test_a_server_drops_a_deleted_document_with_no_failed_request_and_a_run_keeps_its_index(tmp_path):
    build_index(docs := write(tmp_path / "docs", a="A fox.", b="A fox and a dog."), tmp_path / "index")
    with (
        server_process(*CLI, "serve", "--index", tmp_path / "index") as server,
        ThreadPoolExecutor() as pool,
    ):
        assert found_ids(server.url, "fox") == ["a.md#1", "b.md#1"]
        (trainer := connect(url=server.url)).check()
        (chat := connect(url=server.url, follow=True)).check()
        (docs / "a.md").unlink()
        update = pool.submit(build_index, docs, tmp_path / "index")
        for _ in range(1200):
            if (found := found_ids(server.url, "fox")) != ["a.md#1", "b.md#1"]:
                break
            time.sleep(0.05)
        update.result()
        assert found == ["b.md#1"]
        time.sleep(1.5)  # A form that nobody held would be closed by now.
        assert [hit.id for hit in trainer.search_now(["fox"], 3)[0]] == ["a.md#1", "b.md#1"]
        assert [hit.id for hit in chat.search_now(["fox"], 3)[0]] == ["b.md#1"]
        assert [hit.id for hit in connect(url=server.url).search_now(["fox"], 3)[0]] == ["b.md#1"]
        shutil.rmtree(tmp_path / "index")
        assert found_ids(server.url, "dog") == ["b.md#1"]


def test_a_client_that_follows_a_folder_drops_a_deleted_document_and_outlasts_a_damaged_index(tmp_path, capsys):
    build_index(docs := write(tmp_path / "docs", a="A fox.", b="A fox and a dog."), index := tmp_path / "index")
    trainer, chat = connect(index=index), connect(index=index, follow=True)

    def found(client):
        return [hit.id for hit in client.search_now(["fox"], 3)[0]]

    assert found(chat) == ["a.md#1", "b.md#1"]
    (docs / "a.md").unlink()
    build_index(docs, index)
    assert asyncio.run(chat.document("a.md#1")) == []
    assert (found(chat), found(trainer)) == (["b.md#1"], ["a.md#1", "b.md#1"])

    (index / "index.json").write_text("{")
    assert found(chat) == found(chat) == ["b.md#1"]
    assert capsys.readouterr().err.count("the former index is still served") == 1
    shutil.rmtree(index)
    assert found(chat) == ["b.md#1"]
    build_index(write(docs, c="A fox."), index)
    assert found(chat) == ["c.md#1", "b.md#1"]


def test_an_index_on_a_gpu_is_followed_only_on_request(tmp_path):
    build_index(write(tmp_path / "docs", a="A fox."), index := tmp_path / "index")
    cases = (None, False), (None, True), (True, True), (False, False)
    assert [bool(followed_file(index, *case)) for case in cases] == [True, False, True, False]
