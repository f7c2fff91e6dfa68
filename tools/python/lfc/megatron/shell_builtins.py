"""A shell's state, and the simple commands that change it: assignments, builtins and calls."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tree_sitter import Node

from lfc import InputError
from lfc.megatron.launches import TELLING_FLAGS, Launch
from lfc.megatron.shell_syntax import Script, Word, parts, refusal
from lfc.megatron.shell_values import (
    Status,
    calculate,
    gap,
    gap_in,
    is_decimal,
    outcome_of_test,
    require_known,
)
from lfc.megatron.shell_words import NAME, Variables

MOST_COMMANDS = 10_000
# Each may change variables, or the meaning of what follows, in a way that is not followed.
_UNFOLLOWED = """
    alias break builtin command continue coproc declare enable export getopts let local mapfile read
    readarray readonly return select set shift shopt source . time trap typeset unset [ [[ ! { }
""".split()  # noqa: SIM905
_PLAIN_PATH = re.compile(r"/?([^-/][^/]*/)*[^-/][^/]*")
_HARMLESS_OPTIONS = re.compile(
    r"([-+][euvxE]*o (pipefail|errexit|nounset|xtrace) |[-+][aeuvxE]+ )*"
)


@dataclass(eq=False)
class JumpError(Exception):
    kind: str  # exit, return, break or continue
    place: str
    status: Status = True


class Shell(ABC):
    def __init__(self, file: Path, given: list[str]) -> None:
        values = {name: [value] for name, value in os.environ.items()}
        values |= {"@": given, "0": [str(file)], "PWD": [os.getcwd()]}
        self.variables = Variables(values, self._output_of)
        self.launches: list[Launch] = []
        self._script = Script("", "")
        self._functions: dict[str, tuple[Script, Node]] = {}
        self._hidden: dict[str, list[str] | None] | None = None  # by this function's locals
        self._commands = self._loops = 0

    def follow_file(self, file: Path) -> Status:
        try:
            text = file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from error
        if text.lstrip().startswith("--"):  # only flags, on any number of lines
            text = f'flags=({text}\n); pretrain_gpt.py "${{flags[@]}}"'
        with self._setting("BASH_SOURCE", [str(file)]):
            return self._follow_in(Script(text, str(file)))

    def _follow_in(self, script: Script, body: Node | None = None) -> Status:
        outer, self._script = self._script, script
        try:
            return self._block([body] if body else script.root.children)
        finally:
            self._script = outer

    @abstractmethod
    def _block(self, nodes: list[Node]) -> Status:
        """Follows the statements among `nodes`."""

    @contextmanager
    def _setting(self, name: str, value: list[str]) -> Iterator[None]:
        old = self.variables.values.get(name, [])
        self.variables.values[name] = value
        try:
            yield
        finally:
            self.variables.values[name] = old

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        variables = self.variables
        saved = variables.values, variables.inherited, self._functions, self._hidden, self._loops
        variables.values, self._functions = {**variables.values}, {**self._functions}
        self._hidden, self._loops = None if self._hidden is None else {}, 0
        with suppress(JumpError):
            yield
        variables.values, variables.inherited, self._functions, self._hidden, self._loops = saved

    def _fields(self, words: list[Word]) -> list[str]:
        return [field for word in words for field in self.variables.fields(word)]

    def _assignment(self, node: Node, rest: list[Node]) -> tuple[str, list[str]]:
        """`rest` are any further nodes of its word."""
        script, variables = self._script, self.variables
        name, sign, *value = node.children
        key, place = script.text(name), script.place(node)
        is_apart = value and value[0].start_byte > sign.end_byte
        if not re.fullmatch(NAME, key) or key == "IFS" or is_apart:
            raise script.refuse(node)
        old, appends = variables.lookup(key, place), sign.type == "+="
        if value and value[0].type == "array":
            words = script.words(parts(value[0]), span_lines=True)
            if rest or any(re.match(rb"\[.*\]\+?=", word.text) for word in words):
                raise script.refuse(node)
            items = (old if appends else []) + self._fields(words)
            if len(items) > MOST_COMMANDS:
                raise RecursionError
            return key, items
        text = variables.text(script.word(value + rest)) if value + rest else ""
        return key, ["".join(old[:1]) * appends + text, *old[1:]]

    def _assign(self, nodes: list[Node]) -> None:
        for first, *rest in self._script.runs(nodes):
            if first.type != "variable_assignment":
                raise self._script.refuse(first)
            name, value = self._assignment(first, rest)
            self.variables.values[name] = value

    def _declare(self, node: Node) -> Status:
        """All values are expanded before any is assigned."""
        script, keyword = self._script, node.children[0].type
        if keyword in self._functions or (keyword == "local" and self._hidden is None):
            raise script.refuse(node)
        is_local = keyword != "export" and self._hidden is not None
        changes: list[tuple[str, list[str] | None]] = []
        for run in script.runs(node.children)[1:]:
            text = os.fsdecode(script.word(run).text)
            if run[0].type == "variable_assignment" and keyword != "readonly":
                if is_local and run[0].children[1].type == "+=":
                    raise script.refuse(node)
                name, value = self._assignment(run[0], run[1:])
                is_array = run[0].children[-1].type == "array"
                is_new = is_local and name not in (self._hidden or {})
                changes.append((name, value[:1] if is_new and not is_array else value))
            elif re.fullmatch(NAME, text) and keyword != "readonly":
                changes.append((text, None))
            elif text not in ("-a", "-x"):
                raise script.refuse(node)
        for name, new in changes:
            if is_local and self._hidden is not None and name not in self._hidden:
                self._hidden[name] = self.variables.values.get(name)
                self.variables.values[name] = []
            if new is not None:
                self.variables.values[name] = new
        return True

    def _call(self, name: str, given: list[str]) -> Status:
        outer, hidden = (self._hidden, self._loops), dict[str, list[str] | None]()
        self._hidden, self._loops = hidden, 0
        source = gap(name, "$BASH_SOURCE")
        try:
            with self._setting("@", given), self._setting("BASH_SOURCE", [source]):
                return self._follow_in(*self._functions[name])
        except JumpError as jump:
            if jump.kind != "return":
                raise
            return jump.status
        finally:
            self._hidden, self._loops = outer
            for key, old in hidden.items():
                self.variables.values.pop(key, None)
                if old is not None:
                    self.variables.values[key] = old

    def _simple(self, node: Node, more: list[Node]) -> Status:
        script, place = self._script, self._script.place(node)
        runs = script.runs(node.children)
        if any(first.type == "variable_assignment" and rest for first, *rest in runs):
            raise script.refuse(node)
        nodes = [each for each in node.children if each.type != "herestring_redirect"]
        first = next(at for at, each in enumerate(nodes) if each.type in ("command_name", "unset"))
        words = self._fields(script.words(nodes[first:]) + script.words(more))
        require_known("".join(words[:1]), f"the command at {place}")
        if not first:
            is_function = words[:1] and words[0] in self._functions
            return self._call(words[0], words[1:]) if is_function else self._builtin(words, node)
        # Assignments before a program last only as long as it does.
        if not words or words[0] in (*self._functions, *_UNFOLLOWED, "eval", "exec", "exit", "cd"):
            raise script.refuse(node)
        if any(re.search(r"\$\{[^}]*=", script.text(each)) for each in nodes[:first]):
            raise script.refuse(node)
        with self._subshell():
            self._assign(nodes[:first])
            self._builtin(words, node)
        return None

    def _builtin(self, words: list[str], node: Node) -> Status:
        values, place = self.variables.values, self._script.place(node)
        match words:
            case [] | ["true" | ":" | "echo", *_]:
                return True if words else None
            case ["false", *_]:
                return False
            case ["[", *terms, "]"] | ["test", *terms]:
                return outcome_of_test(terms)
            case ["printf", first, *_] if not first.startswith("-v"):
                pass
            case ["command", "-v", *_]:
                pass
            case ["trap", _, *signals] if not {"DEBUG", "ERR", "RETURN"} & {*signals}:
                pass
            case ["set", "--", *rest]:
                values["@"] = rest
            case ["set", *rest] if _HARMLESS_OPTIONS.fullmatch(" ".join([*rest, ""])):
                pass
            case ["shift"] | ["shift", "1" | "2" | "3"] if not gap_in(*values["@"]):
                count = int(words[-1]) if words[1:] else 1
                if count > len(values["@"]):
                    return False
                values["@"] = values["@"][count:]
                return True
            case ["unset", *names] if self._hidden is None and all(
                re.fullmatch(NAME, name) and name not in self._functions for name in names
            ):
                values.update({name: [] for name in names})
            case ["break" | "continue" as kind] if self._loops:
                raise JumpError(kind, place)
            case ["return", *code] if self._hidden is not None:
                raise JumpError("return", place, {"0": True, "1": False}.get("".join(code)))
            case ["exit", *_]:
                raise JumpError("exit", place)
            case ["cd" | "pushd" | "popd", *rest]:
                folder = os.path.normpath(os.path.join(self.variables.first("PWD", place), *rest))
                is_known = words[0] == "cd" and len(rest) == 1 and os.path.isdir(folder)
                unknown = gap(place, "the folder that this leads to")
                values["PWD"] = [folder if is_known else unknown]
                return is_known or None
            case ["source" | ".", name] if self._hidden is None:
                return self._source(name, place)
            case ["eval", *rest]:
                return self._follow_in(Script(" ".join(rest), place, has_lines=False))
            case ["time", name, *rest] if name not in self._functions and "=" not in name:
                return self._builtin([name, *rest], node)
            case ["exec", *rest]:
                self._program(rest, place)
                if rest:
                    raise JumpError("exit", place)
            case [name, *_] if name in (*_UNFOLLOWED, "printf") or re.match(rf"{NAME}\+?=", name):
                raise self._script.refuse(node)
            case _:
                self._program(words, place)
        return None

    def _source(self, name: str, place: str) -> Status:
        folders = [] if "/" in name else self.variables.first("PATH", place).split(":")
        here = self.variables.first("PWD", place)
        for folder in [*folders, ""]:
            file = os.path.join(here, folder, name)
            require_known(file, f"the file that {place} reads")
            if os.path.isfile(file):
                return self.follow_file(Path(file))
        raise refusal(place, f"{name} is not here, and it may set anything")

    def _program(self, words: list[str], place: str) -> None:
        """A launcher may be handed the command as one word, for a shell of its own."""
        variables = self.variables
        for at, word in enumerate(words[:-2]):
            is_shell = os.path.basename(word) in ("sh", "bash") and words[at + 1] in ("-c", "-lc")
            if is_shell and any(flag in words[at + 2] for flag in TELLING_FLAGS):
                with self._subshell():
                    variables.inherited = gap(place, "what this shell inherits")
                    variables.values = {"@": words[at + 4 :], "PWD": variables.values["PWD"]}
                    self._functions, self._hidden = {}, None
                    self._follow_in(Script(words[at + 2], place, has_lines=False))
                return
        if any(word.partition("=")[0] in TELLING_FLAGS for word in words):
            world_size, folder = (variables.first(name, place) for name in ("WORLD_SIZE", "PWD"))
            self.launches.append(Launch(words, world_size, folder, f"at {place}"))

    def _output_of(self, substitution: Node) -> str:
        """That of a few commands that only compute, or else nothing."""
        script, inner = self._script, parts(substitution)
        name = script.text(inner[0].children[0]) if [n.type for n in inner] == ["command"] else ""
        has_escapes = "`" in script.text(substitution) and "\\" in script.text(substitution)
        if name not in ("pwd", "dirname", "expr") or name in self._functions or has_escapes:
            return ""
        place, words = script.place(substitution), []
        with self._subshell():
            words = self._fields(script.words(inner[0].children))
        match words:
            case ["pwd"]:
                return self.variables.first("PWD", place)
            case ["dirname", path] if not gap_in(path) and _PLAIN_PATH.fullmatch(path):
                return os.path.dirname(path) or "."
            case ["expr", a, sign, b] if sign in {*"+-*/%"} and is_decimal(a) and is_decimal(b):
                return calculate(f"{a} {sign} {b}", str, place)
        return ""
