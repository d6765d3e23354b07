"""Requests that every chat template is rendered with."""

import json

AWKWARD = " {{ 7 * 7 }} {% raw %} <b>&'\"\\ \t naïve ß 日本語 🙂\u00a0\r\n"

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a <city> & its 'région'.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": 'A name, such as "Zürich".'},
                "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
                "days": {"type": "integer", "description": "", "maximum": 2**64 - 1},
                "Hours": {"type": "array", "items": {"type": "number", "minimum": 1e-07}},
                "area": {
                    "type": "object",
                    "description": "A box.",
                    "nullable": True,
                    "properties": {"north": {"type": ["number", "null"], "default": None}},
                    "required": ["north"],
                },
                "when": {"oneOf": [{"type": "string"}, {"type": "boolean"}]},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "The time.",
        "parameters": {"type": "object", "properties": {}},
    },
}
ARGUMENTS = {
    "city": "Zürich <'\">",
    "days": 3,
    "Hours": [1.5, 2.0, 1e21],
    "area": {"north": None, "exact": True},
}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words):
    return {"type": "text", "text": words}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, name, content):
    return turn("tool", content, tool_call_id=call_id, name=name)


SYSTEM = turn("system", " Be brief.\n")
USER = turn("user", "Is it raining?")
ANSWER = turn("assistant", "Not yet. ")
WEATHER_CALL = call("a1b2c3d4e", "get_weather", ARGUMENTS)
WEATHER_RESULT = result("a1b2c3d4e", "get_weather", '{"rain": 0.0}')
TEXT_CALL = call("a1b2c3d4e", "get_weather", json.dumps(ARGUMENTS))


def with_tools(*messages):
    return {"messages": list(messages), "tools": [WEATHER, CLOCK]}


CONVERSATIONS = {
    "empty": {"messages": []},
    "one turn": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "several turns": {"messages": [SYSTEM, USER, ANSWER, turn("user", AWKWARD)]},
    "no generation prompt": {"messages": [USER, ANSWER], "add_generation_prompt": False},
    "roles out of turn": {"messages": [USER, USER, SYSTEM, ANSWER, ANSWER]},
    "null content": {"messages": [USER, turn("assistant", None), USER]},
    "text parts": {
        "messages": [
            turn("system", [text("Be brief.")]),
            turn("user", [text("One. "), text(AWKWARD)]),
            turn("assistant", [text("Two.")]),
            turn("user", [text("Three.")]),
        ]
    },
    "image part": {"messages": [turn("user", [{"type": "image"}, text("What is this?")])]},
    "reasoning": {
        "messages": [
            USER,
            turn("assistant", "<think>\nLook outside.\n</think>\n\nNo."),
            USER,
            turn("assistant", "Yes.", reasoning_content="Look again.", thinking="Look again."),
        ],
        "add_generation_prompt": False,
        "enable_thinking": True,
    },
    "thinking off": {"messages": [USER], "enable_thinking": False, "reasoning_effort": "high"},
    "tools": with_tools(USER),
    "tools and system": with_tools(SYSTEM, USER),
    "tool call": with_tools(
        SYSTEM, USER, turn("assistant", "", tool_calls=[WEATHER_CALL]), WEATHER_RESULT, ANSWER, USER
    ),
    "tool call with null content": with_tools(
        USER, turn("assistant", None, tool_calls=[WEATHER_CALL]), WEATHER_RESULT
    ),
    "tool call without content": with_tools(
        USER, {"role": "assistant", "tool_calls": [WEATHER_CALL]}, WEATHER_RESULT
    ),
    "tool call with text arguments": with_tools(
        USER, turn("assistant", "", tool_calls=[TEXT_CALL]), WEATHER_RESULT
    ),
    "two tool calls": with_tools(
        USER,
        turn("assistant", "Wait.", tool_calls=[WEATHER_CALL, call("f5g6h7i8j", "get_time", {})]),
        result("f5g6h7i8j", "get_time", [text("12:00")]),
        WEATHER_RESULT,
    ),
    "built-in tools": {"messages": [USER], "builtin_tools": ["code_interpreter", "brave_search"]},
    "documents": {"messages": [USER], "documents": [{"title": "Rain", "text": "It is wet."}]},
}
REQUESTS = {
    name: {"add_generation_prompt": True} | fields for name, fields in CONVERSATIONS.items()
}


def _same(**request):
    return request, request


def _parts(*messages):
    """The last message has parts of text, which reach a template as they are or joined."""
    *earlier, last = messages
    parts = last | {"content": [text("One. "), text(" Two.")]}
    joined = last | {"content": "One. \n Two."}
    rest = [] if last["role"] in ("user", "tool") else [USER]
    return tuple({"messages": [*earlier, message, *rest]} for message in (parts, parts, joined))


CALLING = turn("assistant", "", tool_calls=[WEATHER_CALL])
AS_THE_CLIENT_RETURNS_IT = turn(
    "assistant", None, refusal=None, annotations=[], audio=None, tool_calls=[TEXT_CALL]
)
PREFILLED = {"messages": [USER, ANSWER], "continue_final_message": True}

# A request in OpenAI's form, and then what apply_chat_template is given for it.
OPENAI_REQUESTS = {
    "several turns": _same(messages=[SYSTEM, USER, ANSWER, turn("user", AWKWARD)]),
    "no generation prompt": _same(messages=[USER, ANSWER], add_generation_prompt=False),
    "documents": _same(**CONVERSATIONS["documents"]),
    "reasoning": _same(messages=[USER, ANSWER | {"reasoning": "Look."}, USER]),
    "continued": (PREFILLED, PREFILLED | {"add_generation_prompt": False}),
    "kwargs": (
        {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [USER], "enable_thinking": False},
    ),
    "nothing in the lists": (
        {"messages": [USER, ANSWER | {"tool_calls": []}, USER], "tools": []},
        {"messages": [USER, ANSWER, USER]},
    ),
    "developer": (
        {"messages": [SYSTEM | {"role": "developer"}, USER]},
        {"messages": [SYSTEM, USER]},
    ),
    "tool round trip": (
        with_tools(SYSTEM, USER, AS_THE_CLIENT_RETURNS_IT, WEATHER_RESULT),
        with_tools(SYSTEM, USER, CALLING, WEATHER_RESULT),
    ),
    "parts of a user": _parts(USER),
    "parts of the system": _parts(SYSTEM),
    "parts of an assistant": _parts(USER, ANSWER),
}
