"""Renders chat templates to the text that transformers' apply_chat_template gives.

A template comes with a model and is not trusted. It runs in Jinja's sandbox with no loader, so it
can read no file, reach none of Python's internals and change none of the messages. transformers
keeps its own environment private, and reads the clock anew in each rendering.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lfc import InputError
from lfc.chat import Message, Tools
from lfc.chat.image_parts import TAG, as_parts
from lfc.chat.message_forms import HIDDEN_TAG, MessageForms
from lfc.data.text import read_whole
from lfc.data.tokenizer_files import named_tokens, read_settings

SET_BY_LFC = {"messages", "tools", "add_generation_prompt"}

read_template = partial(read_whole, "the chat template")


class TemplateRefusal(InputError):
    """The template fails on these messages, though it may take others."""


class GenerationTag(Extension):
    """Accepts the {% generation %} blocks that some templates put around replies."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def make_sandbox() -> jinja2.Environment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = to_json
    # One reading of the clock, so that two renderings of the same messages agree.
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    return sandbox


def find_sources(model: Path) -> tuple[Path, dict[str, str]]:
    """The file of the model's default template, and its templates by name."""
    files = {file.stem: file for file in model.glob("additional_chat_templates/*.jinja")}
    if (default := model / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return default, {name: read_template(file) for name, file in files.items()}
    config = model / "tokenizer_config.json"
    entry = read_settings(config).get("chat_template") or []
    if isinstance(entry, str):
        return config, {"default": entry}
    try:
        return config, {item["name"]: item["template"] for item in entry}
    except (LookupError, TypeError) as error:
        raise InputError(
            f"{config}: chat_template must be a string, or a list of objects with a name and a "
            "template; mend it, or set data.template to a Jinja file"
        ) from error


def no_template(model: Path) -> InputError:
    return InputError(
        f"the model in {model} has no chat template; set data.template to a Jinja file, "
        "put one in the folder as chat_template.jinja, or use the model's instruct version"
    )


class ChatTemplate:
    """`origin` is the template's file, and `names` the variables it reads."""

    def __init__(
        self, source: str, origin: Path, variables: Mapping[str, Any], for_tools: str | None = None
    ) -> None:
        self.origin = origin
        self.names: set[str] = set()
        self._variables = dict(variables)
        self._content: Callable[[str], object] = str
        sandbox = make_sandbox()
        self._default = self._compile(sandbox, source)
        self._for_tools = self._compile(sandbox, for_tools) if for_tools else self._default
        self._forms = MessageForms(self._trial, source)
        self._forms_with_tools = self._forms
        if for_tools:
            self._forms_with_tools = MessageForms(partial(self._trial, tools=[]), for_tools)

    @classmethod
    def load(cls, model: Path, file: Path | None, arguments: Mapping[str, Any]) -> Self:
        """The template in `file`, or else the model's own. `arguments` become its variables."""
        origin, sources = (file, {"default": read_template(file)}) if file else find_sources(model)
        if "default" not in sources:
            raise no_template(model)
        tokens = named_tokens(model)
        template = cls(sources["default"], origin, {**tokens, **arguments}, sources.get("tool_use"))
        if "messages" not in template.names:
            raise InputError(
                f"{origin} never reads `messages`, so it is no chat template; set data.template "
                "to a Jinja file in transformers' format"
            )
        accepted = template.names - SET_BY_LFC
        if unknown := sorted(arguments.keys() - accepted):
            raise InputError(
                f"the chat template in {origin} reads no variable {unknown[0]}, only "
                f"{', '.join(sorted(accepted)) or 'messages'}; remove that template argument"
            )
        return template

    def take_images(self, written: str) -> None:
        """From now on a message may have tags for images. A template that knows of images gets its
        content as parts, and any other gets `written` in the place of each tag."""
        self._content = as_parts
        text = self.attempt([{"role": "user", "content": "?"}])
        if text is None or "'text'" in text:
            self._content = lambda text: TAG.sub(lambda _: written, text)

    def forms(self, tools: Tools) -> MessageForms:
        return self._forms if tools is None else self._forms_with_tools

    def render(
        self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = False
    ) -> str:
        """Every chat goes through here: those of training, `lfc generate` and `lfc eval`."""
        refusals = []
        for given in self.forms(tools).candidates(messages):
            try:
                text = self._render(given, tools, add_generation_prompt)
            except TemplateRefusal as refusal:
                refusals.append(refusal)
                continue
            begin = str(self._variables.get("bos_token", ""))
            if text.startswith(begin * 2):  # the first message has its own
                text = text.removeprefix(begin)
            return text.replace(HIDDEN_TAG, "</think>")
        raise refusals[0]

    def attempt(
        self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = False
    ) -> str | None:
        """As `render`, but None if the template refuses the messages."""
        with suppress(TemplateRefusal):
            return self.render(messages, tools, add_generation_prompt)
        return None

    def _trial(self, messages: Sequence[Message], tools: Tools = None) -> str:
        for start in [], [{"role": "system", "content": "Help."}]:
            with suppress(TemplateRefusal):
                return self._render([*start, *messages], tools, False)
        return ""

    def _render(self, messages: Sequence[Message], tools: Tools, with_prompt: bool) -> str:
        template = self._default if tools is None else self._for_tools
        messages = [
            m | {"content": self._content(m["content"])} if isinstance(m.get("content"), str) else m
            for m in messages
        ]
        given = {"messages": messages, "tools": tools, "add_generation_prompt": with_prompt}
        try:
            return template.render({"documents": None} | self._variables | given)
        except Exception as error:  # an expression in a template can raise anything
            raise TemplateRefusal(
                f"the chat template in {self.origin} refuses the messages: {error}"
            ) from error

    def _compile(self, sandbox: jinja2.Environment, source: str) -> jinja2.Template:
        try:
            self.names |= meta.find_undeclared_variables(sandbox.parse(source))
            return sandbox.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f", at its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise InputError(
                f"the chat template in {self.origin} is not valid Jinja{line}: {error}"
            ) from error
