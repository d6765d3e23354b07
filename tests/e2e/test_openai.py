"""OpenAI's API as its official client and plain HTTP see it, on two ranks of a tiny model."""

import json

import openai
import pytest
from huggingface_hub import InferenceClient
from transformers import AutoTokenizer

from tests.e2e.harness import TIMEOUT
from tests.e2e.http_client import Http
from tests.e2e.tiny_model import (
    BOS,
    CONTEXT,
    EOS,
    LETTERS,
    LOGPROBS,
    PROMPT,
    TOKENIZER,
    TOLERANCE,
    VOCAB_SIZE,
    copy_with_long_context,
)

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return copy_with_long_context(tmp_path_factory.mktemp("openai"))


@pytest.fixture(scope="module")
def server(serve_for_module, folder):
    flags = "--tensor-parallel-size", 2, "--dtype", "float32", "--served-model-name", "tiny", "a/b"
    return serve_for_module("--model", folder, *flags)


@pytest.fixture(scope="module")
def http(server):
    return Http(server)


@pytest.fixture(scope="module")
def client(http):
    # Strict: every answer must fit the client's own types.
    with openai.OpenAI(
        base_url=f"{http.url}/v1", api_key="none", timeout=TIMEOUT, _strict_response_validation=True
    ) as client:
        yield client


def test_models_lists_every_name_with_its_root(client, http, folder):
    listed = [(model.id, model.root, model.max_model_len) for model in client.models.list()]
    assert listed == [("tiny", str(folder), CONTEXT), ("a/b", str(folder), CONTEXT)]
    assert client.models.retrieve("a/b").id == "a/b"
    assert [model["id"] for model in http.json("/v1/models/")["data"]] == ["tiny", "a/b"]


@pytest.mark.parametrize("name", ["tiny", "a/b", "tgi", "dummy", "", None])
def test_the_names_that_clients_send_are_taken(http, name):
    assert http.json(COMPLETIONS, {"model": name, "prompt": "Hi"})["model"] == "tiny"


def test_another_models_name_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="tiny or a/b") as error:
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert error.value.param == "model"


def test_a_completion_is_that_of_grpc_and_has_sixteen_tokens(client, server, pb):
    sampling = {"seed": 7, "temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.5}
    extras = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    answer = client.completions.create(
        model="tiny", prompt="Hi", **sampling, extra_body=extras | {"return_token_ids": True}
    )
    request = pb.GenerateRequest(prompt="Hi", sampling=sampling | extras | {"max_tokens": 16})
    expected = server.stub.Generate(request, timeout=TIMEOUT)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (expected.text, "length")
    assert choice.token_ids == list(expected.token_ids)
    assert choice.prompt_token_ids == TOKENIZER.encode("Hi").ids
    assert answer.usage.total_tokens == len(choice.prompt_token_ids) + 16


def test_choices_come_by_prompt_then_by_n_in_all_four_forms(http):
    texts = ["Hello", "Good night"]
    ids = [TOKENIZER.encode(text).ids for text in texts]

    def ask(prompt, **fields):
        return http.json(COMPLETIONS, {"prompt": prompt, "ignore_eos": True, **fields})

    alone = [ask(text, seed=seed)["choices"][0]["text"] for text in texts for seed in (5, 6)]
    assert len(set(alone)) == 4
    assert ask(ids[1], seed=6)["choices"][0]["text"] == alone[3]
    for prompts in texts, ids:
        answer = ask(prompts, n=2, seed=5)
        assert [(c["index"], c["text"]) for c in answer["choices"]] == list(enumerate(alone))
        assert answer["usage"]["prompt_tokens"] == len(ids[0]) + len(ids[1])
        assert answer["usage"]["completion_tokens"] == 4 * 16


def test_scoring_as_lm_eval_asks_gives_the_logprobs_of_transformers(server):
    request = {"prompt": [PROMPT, PROMPT[:9]], "echo": True, "logprobs": 1, "max_tokens": 1}
    answer = Http(server, {"Authorization": "Bearer "}).json(COMPLETIONS, request | GREEDY)
    for choice, prompt in zip(answer["choices"], request["prompt"], strict=True):
        rows = LOGPROBS[: len(prompt)]
        targets = [*prompt[1:], rows[-1].argmax()]
        first, *logprobs = choice["logprobs"]["token_logprobs"]
        first_top, *top = choice["logprobs"]["top_logprobs"]
        assert first is None and first_top is None
        assert logprobs == pytest.approx(rows[range(len(rows)), targets], abs=TOLERANCE)
        assert [max(row.values()) for row in top] == pytest.approx(rows.max(1), abs=TOLERANCE)
        is_greedy = [own == max(row.values()) for own, row in zip(logprobs, top, strict=True)]
        assert is_greedy == list(rows.argmax(1) == targets)
        names = choice["logprobs"]["tokens"][1:]
        assert [row[name] for row, name in zip(top, names, strict=True)] == logprobs


def test_an_echo_has_offsets_into_its_text(http):
    request = {"prompt": "héllo wörld", "echo": True, "logprobs": 0, "logit_bias": LETTERS}
    (choice,) = http.json(COMPLETIONS, request | {"max_tokens": 3})["choices"]
    text, logprobs = choice["text"], choice["logprobs"]
    assert text.startswith("héllo wörld") and len(text) == len("héllo wörld") + 3
    pairs = list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))
    assert pairs[-1][1] == len(text) - 1
    assert all(text.startswith(name, at) for name, at in pairs[1:] if "bytes:" not in name)

    (choice,) = http.json(COMPLETIONS, request | {"max_tokens": 0})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("héllo wörld", "length")
    assert choice["logprobs"]["token_logprobs"] == logprobs["token_logprobs"][:-3]


def test_prompt_logprobs_are_keyed_by_id_as_in_vllm(http):
    request = {"prompt": PROMPT[:6], "prompt_logprobs": 2, "max_tokens": 1}
    first, *scored = http.json(COMPLETIONS, request)["choices"][0]["prompt_logprobs"]
    assert first is None
    for entry, row, actual in zip(scored, LOGPROBS[:5], PROMPT[1:6], strict=True):
        assert next(iter(entry)) == str(actual)
        assert entry[str(row.argmax())]["rank"] == 1
        expected = {str(i): row[i] for i in (actual, *row.argsort()[-2:])}
        assert {i: e["logprob"] for i, e in entry.items()} == pytest.approx(expected, abs=TOLERANCE)


def test_a_chat_has_the_prompt_of_transformers(client, http, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    in_parts = [messages[0], {"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    answer = client.chat.completions.create(
        model="tiny",
        messages=in_parts,
        max_completion_tokens=40,
        response_format={"type": "text"},
        user="someone",
        store=False,
        metadata={"run": "1"},
        stop=None,
        extra_body=GREEDY | {"return_token_ids": True},
    )
    assert answer.prompt_token_ids == expected
    (choice,) = answer.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == TOKENIZER.decode(choice.token_ids)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(expected), 40)
    assert http.json("/tokenize", {"messages": messages})["tokens"] == expected

    messages.append({"role": "assistant", "content": "Well"})
    continued = http.json("/tokenize", {"messages": messages, "continue_final_message": True})
    expected = tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert continued["tokens"] == expected


def test_a_chats_logprobs_are_raw_and_its_bytes_spell_the_text(client):
    ask = {"model": "tiny", "messages": HELLO, "logprobs": True, "top_logprobs": 3}
    (plain,) = client.chat.completions.create(**ask, max_tokens=1, temperature=0).choices
    (biased,) = client.chat.completions.create(**ask, max_tokens=9, logit_bias=LETTERS).choices
    entries = biased.logprobs.content
    assert entries[0].top_logprobs == plain.logprobs.content[0].top_logprobs
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 9
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode() == biased.message.content
    )


def test_a_chat_stream_is_role_content_finish_usage_done(http, client):
    request = {"messages": HELLO, "max_tokens": 5, "stream": True, "ignore_eos": True}
    role, *tokens, usage, done = http.events(
        CHAT, request | {"stream_options": {"include_usage": True}}
    )
    assert role["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert [event["choices"][0]["finish_reason"] for event in tokens] == [None] * 4 + ["length"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 5, "[DONE]")
    assert all("usage" not in event for event in http.events(CHAT, request)[:-1])

    options = {"include_usage": True, "continuous_usage_stats": True}
    with client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        max_tokens=3,
        stream=True,
        stream_options=options,
        extra_body=GREEDY,
    ) as stream:
        assert [chunk.usage.completion_tokens for chunk in stream][1:] == [1, 2, 3, 3]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_streams_join_to_the_whole_answer(http, path, seed):
    """The model's random bytes make broken characters, and stop strings that span tokens."""
    request = {"prompt": ["Hi", "é"], "echo": seed % 2 == 0, "logprobs": 2}
    if path == CHAT:
        request = {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    request |= {"n": 2, "seed": seed, "temperature": 3, "max_tokens": 60, "ignore_eos": True}

    def text_of(choice):
        part = choice.get("message") or choice.get("delta")
        return part["content"] if part else choice["text"]

    if seed % 3 == 0:
        request["stop"] = [*"12345", text_of(http.json(path, request)["choices"][0])[20:24]]
    whole = http.json(path, request)
    *events, done = http.events(path, request | {"stream": True})
    assert done == "[DONE]"
    pieces = [choice for event in events for choice in event["choices"]]
    num_roles = len(whole["choices"]) if path == CHAT else 0
    assert len(pieces) - num_roles == whole["usage"]["completion_tokens"]
    for choice in whole["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert "".join(map(text_of, own)) == text_of(choice)
        assert [p["finish_reason"] for p in own if p["finish_reason"]] == [choice["finish_reason"]]
        for key, entries in choice["logprobs"].items():
            assert [e for p in own if p["logprobs"] for e in p["logprobs"][key]] == entries


def test_characters_that_python_takes_for_line_ends_arrive(http):
    text = "a\u2028b\u2029c\u0085d\re"
    request = {"prompt": text, "echo": True, "max_tokens": 0, "stream": True}
    assert http.events(COMPLETIONS, request)[0]["choices"][0]["text"] == text


def test_stops_say_why_and_wait_for_min_tokens(http):
    def ask(**fields):
        answer = http.json(COMPLETIONS, {"prompt": "Hi", "temperature": 0, **fields})
        (choice,) = answer["choices"]
        return choice["text"], choice["stop_reason"], answer["usage"]["completion_tokens"]

    letter = TOKENIZER.token_to_id("a")
    only_a = {"logit_bias": {letter: 100}}
    assert ask(**only_a, stop="aaa") == ("", "aaa", 3)
    assert ask(**only_a, stop="aaa", include_stop_str_in_output=True) == ("aaa", "aaa", 3)
    assert ask(**only_a, stop_token_ids=[letter]) == ("", letter, 1)
    eager_to_end = {"logit_bias": {EOS: 100, letter: 50}}
    assert ask(**eager_to_end) == ("", None, 1)
    shown = {"include_stop_str_in_output": True}
    assert ask(**only_a, **shown, stop_token_ids=[letter]) == ("a", letter, 1)
    assert ask(**eager_to_end, **shown)[0] == ""
    assert ask(**eager_to_end, **shown, skip_special_tokens=False)[0] == TOKENIZER.id_to_token(EOS)
    assert ask(**eager_to_end, min_tokens=4) == ("aaaa", None, 5)


def test_tokenize_and_detokenize_agree_with_tokenizers(http):
    text = "Grüße, 世界"
    ids = TOKENIZER.encode(text).ids
    answer = http.json("/tokenize", {"prompt": text})
    assert answer == {"tokens": ids, "count": len(ids), "max_model_len": CONTEXT}
    assert ids[0] == BOS
    bare = http.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert http.json("/detokenize", {"tokens": bare}) == {"prompt": text}


def test_a_prompt_is_truncated_as_transformers_does(http, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    for adds in True, False:
        expected = tokenizer("Good night", truncation=True, max_length=3, add_special_tokens=adds)
        request = {"prompt": "Good night", "truncate_prompt_tokens": 3, "add_special_tokens": adds}
        (choice,) = http.json(COMPLETIONS, request | {"return_token_ids": True})["choices"]
        assert choice["prompt_token_ids"] == expected["input_ids"]


def test_options_that_we_lack_pass_if_they_ask_for_nothing(http):
    idle = {
        "response_format": {"type": "text", "json_schema": None},
        "vllm_xargs": {},
        "bad_words": [],
        "suffix": "",
    }
    answer = http.json(COMPLETIONS, {"prompt": "Hi", "max_completion_tokens": 2} | GREEDY | idle)
    assert answer["usage"]["completion_tokens"] == 2


def test_a_request_id_comes_back(http):
    response = http.fetch(CHAT, {"messages": HELLO, "max_tokens": 1}, {"X-Request-Id": "job-7"})
    assert response.headers["X-Request-Id"] == "job-7"
    assert json.loads(response.text)["id"] == "chatcmpl-job-7"


def test_huggingface_hubs_client_chats(http):
    ask = {"messages": HELLO, "max_tokens": 12, "seed": 3}
    expected = http.json(CHAT, ask)["choices"][0]["message"]["content"]
    for client in InferenceClient(base_url=f"{http.url}/v1"), InferenceClient(http.url):
        assert client.chat_completion(**ask).choices[0].message.content == expected
        chunks = client.chat_completion(**ask, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_FOR_BOTH = [
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", 1e39),
    ("top_p", 0),
    ("max_tokens", 1.5),
    ("max_tokens", 2**40),
    ("max_tokens", CONTEXT),
    ("max_completion_tokens", -1),
    ("min_tokens", 6),
    ("n", 0),
    ("n", 10**6),
    ("best_of", 2),
    ("seed", 1e30),
    ("stop", ["a"] * 65),
    ("stop", 7),
    ("stop_token_ids", [VOCAB_SIZE]),
    ("logit_bias", {str(VOCAB_SIZE): 1}),
    ("logit_bias", {"word": 1}),
    ("logit_bias", [1]),
    ("truncate_prompt_tokens", 0),
    ("stream_options", True),
    ("response_format", {"type": "json_object"}),
    ("guided_regex", "a+"),
    ("guided_json", {}),
    ("use_beam_search", True),
]
BAD = [
    *(
        (path, {field: value}, field)
        for path in (COMPLETIONS, CHAT)
        for field, value in BAD_FOR_BOTH
    ),
    (COMPLETIONS, {"prompt": None}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": {}}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", 1]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [[1], [1, "a"]]}, "prompt[1][1]"),
    (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 1025}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "n"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"tools": [TOOL]}, "tools"),
    (CHAT, {"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
]


def test_bad_fields_are_named_alike_streamed_or_not(http):
    for path, fields, name in BAD:
        given = {"prompt": "Hi"} if path == COMPLETIONS else {"messages": HELLO}
        request = given | {"max_tokens": 5} | fields
        whole, streamed = (http.fetch(path, request | {"stream": s}) for s in (False, True))
        assert (whole.status, streamed.status, streamed.text) == (400, 400, whole.text), fields
        error = json.loads(whole.text)["error"]
        assert (error["param"], error["code"], error["type"]) == (name, 400, "BadRequestError")
        assert error["message"].startswith(name)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"metadata": ' + b"[" * 100_000, "nested more than 64 deep"),
    ],
    ids=range(5),
)
def test_a_body_that_is_not_json_says_why(http, body, cause):
    response = http.fetch(COMPLETIONS, body)
    assert response.status == 400
    assert cause in json.loads(response.text)["error"]["message"]
