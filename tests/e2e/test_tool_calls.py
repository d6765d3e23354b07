"""Tool calls and reasoning through the official clients, from a model that follows a script."""

import json

import openai
import pytest
from huggingface_hub import InferenceClient

from tests.e2e.harness import TIMEOUT
from tests.e2e.http_client import Http
from tests.e2e.scripted_model import write_scripted_model

TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": {}}} for n in ("weather", "time")
]
QUESTION = [{"role": "user", "content": "Weather in Zürich?"}]
CALLS = [("weather", {"city": "Zürich"}), ("time", {"zone": 1})]
ANSWER = ["<answer>", "It is ", "mild."]

# How each format writes a call in its template, and how its model then says CALLS.
FORMATS = {
    "hermes": (
        '{% for c in m.tool_calls %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments | tojson }}}\n</tool_call>\n{% endfor %}",
        ['<tool_call>\n{"na', 'me": "weather", "arguments": {"ci', 'ty": "Zürich"}}\n</tool_'],
        ['call>\n<tool_call>{"arguments": {"zone', '": 1}, "name": "time"}</tool_call>'],
    ),
    "llama3_json": (
        '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": '
        "{{ c.function.arguments | tojson }}}{% endfor %}",
        ["<|python_tag|>", '{"name": "weather", "parameters": {"ci', 'ty": "Zürich"}}'],
        ['; {"name": "time", "param', 'eters": {"zone": 1}}'],
    ),
    "mistral": (
        "{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "{{ c.function | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]{% endif %}",
        ["[TOOL_CALLS]", '[{"name": "weather", "arguments": {"ci', 'ty": "Zürich"}}'],
        [', {"name": "time", "argu', 'ments": {"zone": 1}}]'],
    ),
}


def template(calls):
    """Its last token cues the script: the one that `cue` names, or the answer to a tool."""
    return (
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}" + calls + "<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]"
        "{{ '<answer>' if messages[-1].role == 'tool' else cue }}{% endif %}"
    )


def connect(server):
    url = Http(server).url
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=TIMEOUT).chat.completions


def ask(cue, **fields):
    extras = {"chat_template_kwargs": {"cue": cue}}
    return {"model": "dummy", "messages": QUESTION, "extra_body": extras} | fields


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


@pytest.fixture(scope="module", params=FORMATS)
def server(request, serve_for_module, tmp_path_factory):
    """The parser is left for the server to choose."""
    calls, first, second = FORMATS[request.param]
    folder = write_scripted_model(
        tmp_path_factory.mktemp(request.param),
        scripts=[["<call>", *first, *second], ANSWER],
        special_tokens=["<|python_tag|>", "[TOOL_CALLS]"],
        chat_template=template(calls),
    )
    return serve_for_module(folder, "--enable-auto-tool-choice")


def test_a_round_trip_with_openais_client(server):
    chat = connect(server)
    (choice,) = chat.create(**ask("<call>", tools=TOOLS)).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert calls_of(choice.message) == CALLS
    ids = {call.id for call in choice.message.tool_calls}
    assert len(ids) == 2

    results = [{"role": "tool", "tool_call_id": i, "content": "12 degrees"} for i in ids]
    history = [*QUESTION, choice.message, *results]
    (choice,) = chat.create(**ask("<call>", tools=TOOLS, messages=history)).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is mild.")
    assert choice.message.tool_calls is None

    history[1] = history[1].model_dump()
    http = Http(server)
    ids = http.json("/tokenize", {"messages": history, "tools": TOOLS})["tokens"]
    assert '{"city": "Zürich"}' in http.json("/detokenize", {"tokens": ids})["prompt"]


def test_a_streamed_round_trip_with_openais_client(server):
    chat = connect(server)
    with chat.stream(**ask("<call>", tools=TOOLS)) as stream:
        pieces = [
            e.arguments_delta for e in stream if e.type == "tool_calls.function.arguments.delta"
        ]
        (choice,) = stream.get_final_completion().choices
    assert pieces[:2] == ['{"ci', 'ty": "Zürich"}']
    assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", CALLS)

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "12"}
    history = [*QUESTION, choice.message, result]
    with chat.stream(**ask("<call>", tools=TOOLS, messages=history)) as stream:
        assert stream.get_final_completion().choices[0].message.content == "It is mild."


def test_a_round_trip_with_huggingface_hubs_client(server):
    client = InferenceClient(base_url=Http(server).url)
    (choice,) = client.chat_completion(**ask("<call>", tools=TOOLS, tool_choice="auto")).choices
    assert calls_of(choice.message) == CALLS
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "12"}
    history = [*QUESTION, choice.message, result]
    (choice,) = client.chat_completion(**ask("<call>", tools=TOOLS, messages=history)).choices
    assert choice.message.content == "It is mild."


def test_the_request_can_limit_the_calls(server):
    chat = connect(server)
    (one,) = chat.create(**ask("<call>", tools=TOOLS, parallel_tool_calls=False)).choices
    assert calls_of(one.message) == CALLS[:1]
    (none,) = chat.create(**ask("<call>", tools=TOOLS, tool_choice="none")).choices
    assert (none.finish_reason, none.message.tool_calls) == ("stop", None)
    assert "Zürich" in none.message.content


def test_flags_choose_parsers_and_reasoning_is_split_from_the_answer(serve, tmp_path):
    thought = ["<reason>", "<think>", "Let me ", "see.\n</th", "ink>\n\nSo: "]
    call = ['<tool_call>{"name": "time", "arguments": {"zone": 1}}</tool_call>']
    folder = write_scripted_model(tmp_path, [thought + call], [], template(calls=""))
    chat = connect(serve(folder, "--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"))
    for cue in "<reason>", "<think>":  # The second opens the reasoning in the prompt.
        message = chat.create(**ask(cue, tools=TOOLS)).choices[0].message
        assert (message.reasoning, message.reasoning_content) == ("Let me see.",) * 2
        assert (message.content, calls_of(message)) == ("So:", CALLS[1:])
        deltas = [c.choices[0].delta for c in chat.create(**ask(cue, tools=TOOLS, stream=True))]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
        assert "".join(delta.content or "" for delta in deltas) == message.content
