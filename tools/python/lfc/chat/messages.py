"""Brings messages and tools, as any trainer writes them, to the form that chat templates take."""

import json
from typing import Any

from lfc.chat import Message, Tools
from lfc.chat.loss_flags import DETAIL_KEYS, Pieces, detailed_pieces, read_flag
from lfc.chat.message_forms import THINKING_TEXT, thinking_key
from lfc.data.cells import parse_cell
from lfc.data.fields import FieldNames, folded, is_blank
from lfc.data.records import RecordError, excerpt

# lfc's own keys in a message: whether it counts, and its content's Pieces if only some do.
COUNTS, PIECES = "lfc_counts", "lfc_pieces"
THINKING_PARTS = ("reasoning", "thinking")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def counts(message: Message) -> bool:
    return bool(message.get(COUNTS, message["role"] == "assistant"))


def part_text(part: object, *types: str) -> str | None:
    """The text of a content part of one of these types. LLaMA-Factory's key for it is `value`."""
    if not isinstance(part, dict) or part.get("type") not in types:
        return None
    texts = (part.get(key) for key in (part["type"], "text", "value", "content"))
    return next((text for text in texts if isinstance(text, str)), None)


def is_text_parts(value: object) -> bool:
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(part_text(part, "text") is not None for part in parts)


def as_text(value: object, what: str) -> str:
    """Takes a number, as a table's column of answers has, and OpenAI's list of text parts."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and is_text_parts(value):
        return "".join(part_text(part, "text") or "" for part in value)
    raise RecordError(f"{what} must be text, but is {excerpt(value)}")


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
            raise RecordError(
                f"{what} must be a list, or JSON for one, but is {excerpt(value)} ({error})"
            ) from error
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list | None):
        raise RecordError(f"{what} must be a list, but is {excerpt(value)}")
    return value or []


def as_function(item: object, what: str) -> dict[str, Any]:
    """Puts a bare tool or call within {"type": "function", "function": …}."""
    function: Any = item.get("function", item) if isinstance(item, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(item, dict) and isinstance(name, str)):
        raise RecordError(f"{what} must be an object with a name, but is {excerpt(item)}")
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


def take_parts(message: Message, what: str) -> None:
    """Moves the parts of a reply that are thinking or calls to keys of their own."""
    kept = []
    for part in message["content"]:
        if (thinking := part_text(part, *THINKING_PARTS)) is not None:
            message["reasoning_content"] = message.get("reasoning_content", "") + thinking
        elif (call := part_text(part, "tool_call")) is not None:
            message["tool_calls"] = as_list(message.get("tool_calls"), what) + as_list(call, what)
        else:
            kept.append(part)
    message["content"] = kept or ""


def read_counting(message: Message, content: object, what: str) -> Message:
    """COUNTS and PIECES, where the message has flags. `content` is as the file had it."""
    is_reply = message["role"] == "assistant"
    flag = read_flag(message, what, is_reply)
    whole = is_reply if flag is None else flag
    pieces: Pieces = []
    if details := next((message[key] for key in DETAIL_KEYS if message.get(key)), None):
        pieces = detailed_pieces(message["content"], as_list(details, what), what)
    elif isinstance(content, list) and is_text_parts(content):
        for part in content:
            own = read_flag(part, f"a part of {what}", is_reply)
            pieces.append((part_text(part, "text") or "", whole if own is None else own))
    said = {counted for text, counted in pieces if text} or {whole}
    if len(said) > 1:
        return {COUNTS: True, PIECES: pieces}
    return {} if said == {is_reply} else {COUNTS: not is_reply}


def read_message(item: object, names: FieldNames, what: str) -> Message:
    """Keys that lfc does not know, such as `reasoning_content`, are left for the template."""
    if not isinstance(item, dict):
        raise RecordError(
            f"{what} must be an object with a role and content, but is {excerpt(item)}"
        )
    message: Message = {
        names.messages.get(folded(key)) or key: value
        for key, value in item.items()
        if value is not None
    }
    written = message.get("role")
    if not isinstance(written, str):
        raise RecordError(
            f"{what} has no role among its keys {excerpt(list(item))}; if one of them is the "
            "role, name it in data.fields.role"
        )
    role = names.roles.get(folded(written), "").removesuffix("_role")
    if not role:
        raise RecordError(
            f"{what} has the role {excerpt(written)}, which is none of {', '.join(names.roles)}; "
            "say whose it is in data.fields.user_role, assistant_role, system_role, call_role or "
            "tool_role"
        )

    if role == "assistant" and isinstance(message.get("content"), list):
        take_parts(message, f"the tool call in {what}")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "call":
        role, calls = "assistant", calls or message.pop("content", None)
        thinks = isinstance(calls, str) and not calls.lstrip().startswith(("{", "["))
        if thinks and (thinking := THINKING_TEXT.match(calls)):
            message["content"], calls = thinking[0], calls[thinking.end() :]
    if calls := read_calls(calls, f"the tool call in {what}"):
        message["tool_calls"] = calls
        message.setdefault("content", "")
    if "content" not in message:
        raise RecordError(
            f"{what} has no content, or a null one; if it has another name among "
            f"{excerpt(list(item))}, give that in data.fields.content"
        )
    content = message["content"]
    if role == "tool" and not isinstance(content, str) and not is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message |= {"role": role, "content": as_text(content, f"the content of {what}")}
    return message | read_counting(message, content, what)


def as_messages(item: object, names: FieldNames) -> list[object]:
    """ms-swift has an object for each exchange, whose keys are roles: {human: …, assistant: …}."""
    if not isinstance(item, dict) or any(names.messages.get(folded(key)) for key in item):
        return [item]
    said = {names.roles.get(folded(k)): (k, v) for k, v in item.items() if v is not None}
    if "user_role" not in said:
        return [item]
    rest = {key: value for key, value in item.items() if folded(key) not in names.roles}
    return [
        (rest if role == "assistant_role" else {})
        | {"role": said[role][0], "content": said[role][1]}
        for role in ("system_role", "user_role", "assistant_role")
        if role in said and (role != "system_role" or said[role][1])
    ]


def continues_reply(reply: Message, message: Message) -> bool:
    """Calls with no result between them are made at once, in the reply that precedes them."""
    is_bare_call = "tool_calls" in message and not (message["content"] or thinking_key(message))
    return reply["role"] == message["role"] == "assistant" and is_bare_call


def joined(reply: Message, call: Message) -> Message:
    """The reply counts only if all its calls do, and its text only if it did before."""
    whole = reply | {"tool_calls": [*reply.get("tool_calls", ()), *call["tool_calls"]]}
    if not counts(call):
        return whole | {COUNTS: False}
    if counts(reply) or "tool_calls" in reply or thinking_key(reply):
        return whole
    return whole | {COUNTS: True, PIECES: [(reply["content"], False)]}


def read_messages(value: object, names: FieldNames, field: str) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(as_list(value, repr(field)), 1):
        for given in as_messages(item, names):
            message = read_message(given, names, f"message {number} of {field!r}")
            if messages and continues_reply(messages[-1], message):
                messages[-1] = joined(messages[-1], message)
            else:
                messages.append(message)
    return messages
