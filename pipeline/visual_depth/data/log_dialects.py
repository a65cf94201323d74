"""Translates a request from the API that it was logged in into the body of an OpenAI chat request.

The APIs are OpenAI's two, Anthropic's, Gemini's and Ollama's. A request that is in that form already stays as it is.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from visual_depth.data import cells, chats
from visual_depth.data.chat_body import Body, image_part
from visual_depth.data.prompts import IMAGE_MARK
from visual_depth.errors import InputError

CHATS = (*chats.CHAT_COLUMNS, "input", "contents")
SYSTEMS = ("system", "instructions", "system_instruction", "systeminstruction")
# These hold further fields of the request, which are named as Python or as JavaScript would name them.
GROUPS = (
    *("options", "generation_config", "generationconfig", "config", "extra_body"),
    *("model_parameters", "modelparameters", "optional_params"),
)
RENAMED = {
    **dict.fromkeys(("num_predict", "max_output_tokens", "max_new_tokens"), "max_tokens"),
    "stop_sequences": "stop",
    "candidate_count": "n",
}
# A reply is the same whether it is streamed or not.
NOT_SENT = ("stream", "stream_options", "keep_alive")
# The keys under which a tool's call and its result have their parts, in any of the APIs.
CALL_TYPES, RESULT_TYPES = ("tool_use", "tool_call", "function_call"), ("tool_result", "tool_call_response")
CALL_ID, ARGUMENTS = ("call_id", "tool_use_id", "id", "name"), ("arguments", "args", "input")
RESULTS, SCHEMAS = ("content", "response", "output", "result"), ("parameters", "input_schema", "parameters_json_schema")


def as_chat_body(request: Mapping[str, Any], chat: str, marks: bool) -> Body:
    """Returns the body for a request whose messages are under `chat`, with each image whole in its `url`.

    With `marks`, an <image> in a text stands for an image that the row lists.
    """
    fields = {name: value for name, value in request.items() if name not in GROUPS and value is not None}
    for group in (request[name] for name in GROUPS if isinstance(request.get(name), dict)):
        fields |= {_snake_case(name): value for name, value in group.items() if value is not None}
    turns, system = fields.pop(chat), cells.first_filled(_snake_keys(fields), *SYSTEMS)
    if chat == "prompt":
        turns = [{"role": "user", "content": turns, "images": fields.pop("images", None)}]
    if system:
        turns = [{**system, "role": "system"} if isinstance(system, dict) else _said("system", system), *turns]
    body = {
        RENAMED.get(name, name): value
        for name, value in fields.items()
        if name not in NOT_SENT and _snake_case(name) not in SYSTEMS
    }
    return _with_openai_fields(body) | {"messages": [each for turn in turns for each in _messages(turn, marks)]}


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])[A-Z]", lambda letter: f"_{letter[0].lower()}", name)


def _snake_keys(fields: Mapping[str, Any]) -> Body:
    return {_snake_case(name): value for name, value in fields.items() if value is not None}


def _said(role: str, content: Any) -> Body:
    return {"role": role, "content": content}


def _with_openai_fields(body: Body) -> Body:
    """Replaces the other APIs' ways to ask for JSON, for thinking and for tools."""
    text = body.pop("text") if isinstance(body.get("text"), dict) else {}
    wanted = [body.pop(name, None) for name in ("format", "response_schema", "response_json_schema")]
    if schema := next((each for each in wanted if isinstance(each, dict)), None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": _schema(schema)}}
    elif "json" in wanted or body.get("response_mime_type") == "application/json":
        body["response_format"] = {"type": "json_object"}
    elif format := dict(text.pop("format", None) or {}):
        kind = format.pop("type")
        body["response_format"] = {"type": kind} | ({kind: format} if format else {})
    if body.get("response_mime_type") in ("application/json", "text/plain"):
        del body["response_mime_type"]
    if (think := body.pop("think", True)) is not True:  # Ollama's models think unless they are told not to.
        body["reasoning_effort"] = think or "none"
    if isinstance(body.get("tools"), list):
        body["tools"] = [each for tool in body["tools"] for each in _tools(tool)]
    if isinstance(choice := body.get("tool_choice"), dict) and "function" not in choice:
        named = {"type": "function", "function": {"name": choice.get("name")}}
        plain = {"auto": "auto", "any": "required", "none": "none"}.get(choice.get("type", ""), choice)
        body["tool_choice"] = named if "name" in choice else plain
    return body | text


def _schema(schema: Any) -> Any:
    """Returns a JSON schema with its types in lower case. Gemini writes them in capitals."""
    if isinstance(schema, list):
        return list(map(_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: each.lower() if key == "type" and isinstance(each, str) else _schema(each) for key, each in schema.items()
    }


def _tools(tool: Any) -> Iterator[Any]:
    own = _snake_keys(tool) if isinstance(tool, dict) else {}
    if declared := own.get("function_declarations"):
        yield from (each for function in declared for each in _tools(function))
    elif "name" in own and own.get("type", "function") == "function":
        function = {name: own[name] for name in ("name", "description", "strict") if name in own}
        parameters = {"parameters": _schema(schema)} if (schema := cells.first_filled(own, *SCHEMAS)) else {}
        yield {"type": "function", "function": function | parameters}
    else:
        yield tool


def _messages(turn: Body, marks: bool) -> Iterator[Body]:
    """Yields a turn's messages. It has several if it holds the results of tools, each of which is a message here."""
    if turn.get("type") in ("function_call", "function_call_output"):
        turn = _said("assistant" if turn["type"] == "function_call" else "user", [turn])
    given = cells.text(cells.first_filled(turn, "role", "from") or "user").lower()
    role = given if given in ("developer", "tool", "function") else chats.role_of({"role": given})
    taken = ("from", "value", "text", "parts", "images", "type", "content")
    message: Body = {key: value for key, value in turn.items() if key not in taken and value is not None} | {
        "role": role
    }
    parts = chats.parts_of({"content": None, **turn}) + [""] * (turn.get("content") == "" and not turn.get("images"))
    results, calls = [each for each in map(_result, parts) if each], [each for each in map(_call, parts) if each]
    for result in results:
        yield from _messages(result, marks)
    said = [each for part in parts if not (_result(part) or _call(part)) for each in _parts(part, marks)]
    if calls or "tool_calls" in message:
        message["tool_calls"] = calls or [_with_text_arguments(call) for call in message["tool_calls"]]
    if (isinstance(turn.get("content"), list) and said) or any(part["type"] != "text" for part in said):
        yield message | {"content": said}
    elif said or not results:
        has_content = said or "content" in turn
        yield message | ({"content": "\n".join(part["text"] for part in said) if said else None} if has_content else {})


def _parts(part: Any, marks: bool) -> Iterator[Body]:
    """Yields a part as OpenAI's API takes it. A text with marks becomes several."""
    if part is None:
        return
    own = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    if own.get("type") == "image_url" and own.get("image_url"):
        image = own["image_url"]
        yield own | {"image_url": _without_nulls(image) if isinstance(image, dict) else image}
        return
    if media := _media(_snake_keys(own)):
        yield image_part(media)
        return
    text, image = chats.text_and_image(own or part)
    if image is not None:
        yield image_part(image, **{name: own[name] for name in ("detail",) if name in own})
    written = cells.first_filled(own, "text", "content") if own else part  # With the spaces that it was sent with.
    text = written if isinstance(written, str) and image is None else text
    first, *others = IMAGE_MARK.split(text)[::2] if marks else [text]
    if image is None and not others:
        yield (own if own.get("type") == "text" and "text" in own else {"type": "text"}) | {"text": text}
        return
    for piece in (first, *(each for other in others for each in (None, other))):
        yield from [image_part() if piece is None else {"type": "text", "text": piece}] * (piece != "")


def _without_nulls(fields: Mapping[str, Any]) -> Body:
    """Leaves out the keys that Parquet adds to an object because other rows have them."""
    return {key: value for key, value in fields.items() if value is not None}


def _media(part: Body) -> str | None:
    """Returns the URL of the image in one of Gemini's parts or OpenTelemetry's, or None if it is another kind."""
    if not (held := part.get("inline_data") or part.get("file_data")) and part.get("type") not in ("blob", "uri"):
        return None
    own = _snake_keys(held or part)
    kind = own.get("mime_type") or f"{own.get('modality', 'image')}/png"
    if not kind.startswith("image/"):
        raise InputError(f"a turn holds a file of type {kind!r}; only text and images are read")
    data = cells.first_filled(own, "data", "content") or ""
    return own.get("file_uri") or own.get("uri") or (data if data.startswith("data:") else f"data:{kind};base64,{data}")


def _tool_part(part: Any, types: tuple[str, ...], key: str) -> Body | None:
    own = _snake_keys(part) if isinstance(part, dict) else {}
    return own if own.get("type") in types else own.get(key)


def _call(part: Any) -> Body | None:
    if not (call := _tool_part(part, CALL_TYPES, "function_call")):
        return None
    function = {"name": call.get("name"), "arguments": cells.first_filled(call, *ARGUMENTS) or {}}
    return _with_text_arguments({"id": cells.first_filled(call, *CALL_ID), "type": "function", "function": function})


def _with_text_arguments(call: Body) -> Body:
    if not isinstance(arguments := call.get("function", {}).get("arguments"), dict):
        return call
    return call | {"function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}


def _result(part: Any) -> Body | None:
    if not (result := _tool_part(part, (*RESULT_TYPES, "function_call_output"), "function_response")):
        return None
    content = cells.first_filled(result, *RESULTS) or ""
    is_parts = isinstance(content, list) and all(isinstance(each, dict) and "type" in each for each in content)
    content = content if isinstance(content, str) or is_parts else json.dumps(content, ensure_ascii=False)
    return _said("tool", content) | {"tool_call_id": cells.first_filled(result, *CALL_ID)}
