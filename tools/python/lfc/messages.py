"""Brings OpenAI's and ShareGPT's messages and tools to the form that chat templates take."""

import json
from typing import Any

from lfc.cells import parse_cell
from lfc.fields import FieldNames, folded, is_blank
from lfc.rows import RowError, excerpt
from lfc.templates import Message, Tools


def is_text_parts(value: object) -> bool:
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in parts
    )


def as_text(value: object, what: str) -> str:
    """Takes a number, as a table's column of answers has, and OpenAI's list of text parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and is_text_parts(value):
        return "".join(part["text"] for part in value)
    raise RowError(f"{what} must be text, but is {excerpt(value)}")


def as_list(value: object, what: str) -> list[Any]:
    """Takes JSON within a string, as ShareGPT and CSV have it, and one object for a list of one."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            if (printed := parse_cell(value)) is not None:
                return as_list(printed, what)
            raise RowError(
                f"{what} must be a list, or JSON for one, but is {excerpt(value)} ({error})"
            ) from error
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list | None):
        raise RowError(f"{what} must be a list, but is {excerpt(value)}")
    return value or []


def as_function(item: object, what: str) -> dict[str, Any]:
    """Puts a bare tool or call within {"type": "function", "function": …}."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not (isinstance(item, dict) and isinstance(function, dict)) or not isinstance(
        function.get("name"), str
    ):
        raise RowError(f"{what} must be an object with a name, but is {excerpt(item)}")
    if function is not item:
        wrapped = {key: value for key, value in item.items() if value is not None}
        return wrapped if "type" in wrapped else {"type": "function"} | wrapped
    outer = {key: item[key] for key in ("id", "type") if item.get(key) is not None}
    inner = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {"type": "function"} | outer | {"function": inner}


def read_tools(value: object) -> Tools:
    return [as_function(tool, "a tool") for tool in as_list(value, "tools")] or None


def read_calls(value: object, what: str) -> list[dict[str, Any]]:
    calls = [as_function(call, what) for call in as_list(value, what)]
    for call in calls:
        if call["function"].get("arguments") is None:
            call["function"] = call["function"] | {"arguments": {}}
    return calls


def read_message(item: object, names: FieldNames, what: str) -> Message:
    """Keys that lfc does not know, such as `reasoning_content`, are left for the template."""
    if not isinstance(item, dict):
        raise RowError(f"{what} must be an object with a role and content, but is {excerpt(item)}")
    message: Message = {
        names.messages.get(folded(key)) or key: value
        for key, value in item.items()
        if value is not None
    }
    written = message.get("role")
    if not isinstance(written, str):
        raise RowError(
            f"{what} has no role among its keys {excerpt(list(item))}; if one of them is the "
            "role, name it in data.fields.role"
        )
    role = names.roles.get(folded(written), "").removesuffix("_role")
    if not role:
        raise RowError(
            f"{what} has the role {excerpt(written)}, which is none of {', '.join(names.roles)}; "
            "say whose it is in data.fields.user_role, assistant_role, system_role or tool_role"
        )

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "call":
        role, calls = "assistant", calls or message.pop("content", None)
    if calls := read_calls(calls, f"the tool call in {what}"):
        message["tool_calls"] = calls
        message.setdefault("content", "")
    if "content" not in message:
        raise RowError(
            f"{what} has no content, or a null one; if it has another name among "
            f"{excerpt(list(item))}, give that in data.fields.content"
        )
    content = message["content"]
    if role == "tool" and not isinstance(content, str) and not is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"{what} has the weight {excerpt(message['weight'])}; it must be 0 or 1")
    return message | {"role": role, "content": as_text(content, f"the content of {what}")}


def read_messages(value: object, names: FieldNames, field: str) -> list[Message]:
    items = as_list(value, repr(field))
    return [
        read_message(item, names, f"message {n} of {field!r}") for n, item in enumerate(items, 1)
    ]


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI holds a call's arguments as JSON in a string, which most templates would quote."""

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            return call
        try:
            value = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise RowError(
                f"the arguments of the call to {call['function']['name']} must be JSON, but are "
                f"{excerpt(arguments)} ({error})"
            ) from error
        return call | {"function": call["function"] | {"arguments": value}}

    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [parsed(call) for call in message["tool_calls"]]}
