import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
import torch

from retrieval.files import write_jsonl
from retrieval.rankers.index import build_index
from search_r1 import Assistant
from search_r1.serving.assistant import open_engine
from search_r1.serving.chat import create_app
from search_r1.serving.openai_api import ChatRequest, Completion
from verl.workers.rollout.model_runner import ModelRunner

from support.reports import episode
from support.runs import A, read_rows
from support.scripted import QUESTION
from support.serving import CLI, Unreliable, server_process, wait_for

GREEDY = [f"{A}.rollout.val_kwargs.do_sample=false", f"{A}.model.dtype=float32"]


def client_of(url, key="none"):
    return openai.OpenAI(
        base_url=f"{url.rstrip('/')}/v1", api_key=key, max_retries=0, http_client=httpx.Client(trust_env=False)
    )


def ask(client, question, **more):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}], **more)


@pytest.fixture
def retriever(colour_task, run_app):
    return Unreliable(colour_task.index, run_app)


@pytest.fixture
def served(searcher, retriever, run_app):
    with open_engine(searcher, None, retriever.url, [*GREEDY, "retriever.retries=0"]) as engine:
        yield client_of(run_app(create_app(engine, "tiny", max_clients=2))), engine, retriever
        retriever.set()


def test_a_deleted_passage_is_no_source_of_the_next_answer(searcher, known, colour_task, tmp_path):
    rows = read_rows(colour_task.index / "passages" / "passages.jsonl")
    write_jsonl(corpus := tmp_path / "corpus.jsonl", rows)
    build_index(corpus, index := tmp_path / "index")
    with Assistant(searcher, index=index, settings=GREEDY) as assistant:
        deleted = assistant.ask(known["question"]).sources[0].id
        write_jsonl(corpus, [row for row in rows if row["id"] != deleted])
        build_index(corpus, index)
        again = assistant.ask(known["question"])
    assert again.queries and deleted not in [each.id for each in again.sources]


def test_the_openai_client_gets_what_ask_gets_and_an_error_when_the_server_stops(searcher, known, retriever):
    with Assistant(searcher, settings=GREEDY) as assistant:
        first = assistant.ask(known["question"])
        second = assistant.ask(known["question"], [first])
    command = *CLI, "chat", "--model", searcher, "--url", retriever.url, *GREEDY
    with server_process(*command, SEARCH_R1_CHAT_TOKEN="secret") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{server.url}health", trust_env=False).json() == {"status": "ok"}
        with pytest.raises(openai.AuthenticationError):
            client_of(server.url).models.list()
        client = client_of(server.url, "secret")
        assert [each.id for each in client.models.list()] == ["global_step_15"]
        reply = ask(client, known["question"])
        assert reply.choices[0].message.content == first.answer == known["answer"]
        assert [each["query"] for each in reply.searches] == list(first.queries)
        assert reply.sources == [first.to_json()["sources"][0] | {"holds_answer": True}]

        *chunks, last = ask(client, known["question"], stream=True, stream_options={"include_usage": True})
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == first.answer
        assert [each.search for each in chunks if hasattr(each, "search")] == reply.searches
        assert (chunks[-1].choices[0].finish_reason, chunks[-1].sources, last.usage) == (
            "stop",
            reply.sources,
            reply.usage,
        )

        asked = {"role": "user", "content": [{"type": "text", "text": known["question"]}]}
        messages = [{"role": "system", "content": "Be brief."}, asked, reply.choices[0].message, asked]
        follow_up = client.chat.completions.create(model="any", messages=messages)
        assert follow_up.choices[0].message.content == second.answer == first.answer
        assert follow_up.usage == reply.usage

        for question, more, words in [
            ("x" * 999, {"stream": True}, "shorten it"),
            (" ", {}, "empty"),
            ("x", {"n": 2}, "body.n"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                ask(client, question, **more)
        with pytest.raises(openai.APIStatusError, match="262,144 bytes"):
            ask(client, "x" * 300_000)

        retriever.clear()
        with ThreadPoolExecutor() as pool:
            whole = pool.submit(ask, client, known["question"])
            wait_for(lambda: retriever.waiting)
            streamed = pool.submit(list, ask(client, known["question"], stream=True))
            server.terminate()
            assert whole.exception().code == streamed.exception().code == "server_stopping"
        assert whole.exception().status_code == 503


def test_questions_share_passes_and_get_the_answers_that_they_get_alone(searcher, colour_task, monkeypatch):
    questions = [row["question"] for row in read_rows(colour_task.held_out)[:8]]
    step, passes = ModelRunner._forward, []
    monkeypatch.setattr(ModelRunner, "_forward", lambda own: passes.append(1) or step(own))

    async def together():
        rude = assistant.ask_async(questions[0], on_text=lambda _: 1 / 0)
        return await asyncio.gather(rude, *map(assistant.ask_async, questions), return_exceptions=True)

    before = torch.are_deterministic_algorithms_enabled()
    with Assistant(searcher, settings=GREEDY) as assistant:
        alone = [assistant.ask(each) for each in questions]
        one_by_one = len(passes)
        failed, *replies = asyncio.run(together())
        assert torch.are_deterministic_algorithms_enabled() == before
    assert replies == alone and isinstance(failed, ZeroDivisionError)
    assert len(passes) - one_by_one < one_by_one / 2


def test_overload_is_refused_and_a_client_that_leaves_frees_its_episode(served, known):
    client, engine, retriever = served
    retriever.clear()
    stream = ask(client, known["question"], stream=True)
    with ThreadPoolExecutor() as pool:
        impatient = pool.submit(ask, client, known["question"], timeout=2)
        wait_for(lambda: len(engine.groups) == 2)
        with pytest.raises(openai.RateLimitError, match="2 questions"):
            ask(client, known["question"])
        assert isinstance(impatient.exception(), openai.APITimeoutError)
    wait_for(lambda: len(engine.groups) == 1)
    stream.close()
    wait_for(lambda: not engine.groups)
    retriever.set()
    assert ask(client, known["question"]).choices[0].message.content == known["answer"]


def test_a_dead_retriever_gives_an_error_and_no_answer_until_it_is_back(served, known):
    client, _, retriever = served
    retriever.is_dead, heard = True, []
    with pytest.raises(openai.InternalServerError, match="502"):
        ask(client, known["question"])
    with pytest.raises(openai.APIError, match="retriever"):
        heard.extend(chunk.choices[0].delta.content for chunk in ask(client, known["question"], stream=True))
    assert heard and not any(heard)
    retriever.is_dead = False
    assert ask(client, known["question"]).choices[0].message.content == known["answer"]


def test_citations_other_clients_messages_and_the_small_routes(served, known):
    client, _, _ = served
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What time is it here?"}, picture]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "12:00"},
        {"role": "assistant", "content": "Noon."},
        {"role": "user", "content": [picture]},
        {"role": "assistant", "content": "A clock."},
        {"role": "user", "content": known["question"]},
        {"role": "system", "content": "Be brief."},
    ]
    assert ChatRequest(messages=messages).question() == (known["question"], [("What time is it here?", "Noon.")])
    reply = client.chat.completions.create(model="any", messages=messages)
    (cited,) = [each.to_dict() for each in reply.choices[0].message.annotations]
    span = {"start_index": 0, "end_index": len(known["answer"])}
    citation = {"url": f"passage:{reply.sources[0]['id']}", "title": known["id"], **span}
    assert cited == {"type": "url_citation", "url_citation": citation}
    deltas = [chunk.choices[0].delta for chunk in ask(client, known["question"], stream=True)]
    assert [each.annotations for each in deltas if each.content] == [[cited]]
    for count, words in [(1, "only text"), (3, "must be the user's")]:
        with pytest.raises(openai.BadRequestError, match=words):
            client.chat.completions.create(model="any", messages=messages[:count])

    assert client.models.retrieve("tiny") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="only the model tiny"):
        client.models.retrieve("some/other")


@pytest.mark.parametrize(
    ("extra", "url"),
    [
        ({"url": "https://example.org/a?b", "file": "x.html"}, "https://example.org/a?b"),
        ({"url": "javascript:alert(1)", "file": "new/a b#.pdf", "page": 7}, "new/a%20b%23.pdf#page=7"),
    ],
)
def test_a_citation_leads_to_a_web_page_or_a_file(extra, url):
    made = replace(episode(0, "Paris"), question=QUESTION)
    (call,) = made.turns[0].calls
    found = replace(call, passages=(replace(call.passages[0], extra=extra),), evidence=call.passages[0].contents)
    made.turns[0] = replace(made.turns[0], calls=(found,))
    (cited,) = Completion("tiny").whole(made)["choices"][0]["message"]["annotations"]
    assert cited["url_citation"]["url"] == url


@pytest.mark.parametrize(
    ("question", "passage", "not_found"),
    [
        ("Who is the ruler of Atlantis?", "The ruler of Dunatonia is Ada.", ("Atlantis",)),
        ("who is the ruler of atlantis", "The ruler of Dunatonia is Ada.", ("atlantis",)),
        ("Name New Dunatonia's ruler.", "Old Dunatonia is ruled by Ada.", ("New",)),
        ("谁是亚特兰蒂斯的统治者？", "法国的统治者是 Ada。", ("谁是亚特兰蒂斯的统治者",)),
        ("谁是法国的统治者？", "法国的统治者是 Ada。", ()),
        ("Tell me who is Dunatonia's ruler?", "Dunatonia is ruled by Ada.", ()),
        ("Who?", "Ada.", ()),
    ],
)
def test_an_answer_from_a_passage_about_something_else_is_not_cited(question, passage, not_found):
    made = replace(episode(0, "Ada", passage), question=replace(QUESTION, text=question))
    reply = Completion("tiny").whole(made)
    assert reply["support"] == {"finding": "subject_not_found" if not_found else "in_passages", "not_found": not_found}
    assert bool(reply["choices"][0]["message"]["annotations"]) == (not not_found)
