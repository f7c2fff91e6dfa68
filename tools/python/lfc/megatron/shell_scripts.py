"""Follows a launch script to its training command, and runs none of its commands.

The flags are Bash's, or the script is refused. Where only a run could decide a test, both branches
are followed, and each variable in which they end up differing becomes a gap.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from tree_sitter import Node

from lfc import InputError
from lfc.megatron.launches import TELLING_FLAGS, Launch, describes_model, only_launch
from lfc.megatron.shell_syntax import WAY_OUT, Script, Stage, Word, parts, refusal
from lfc.megatron.shell_values import (
    Status,
    both,
    calculate,
    either,
    gap,
    gap_in,
    is_decimal,
    matches,
    negated,
    outcome_of_test,
    require_known,
)
from lfc.megatron.shell_words import NAME, Variables

Values = dict[str, list[str]]

_MOST_COMMANDS = 10_000
# Each may change variables, or the meaning of what follows, in a way that is not followed.
_UNFOLLOWED = """
    alias break builtin command continue coproc declare enable export getopts let local mapfile read
    readarray readonly return select set shift shopt source . time trap typeset unset [ [[ ! { }
""".split()  # noqa: SIM905
_HARMLESS_OPTIONS = re.compile(
    r"([-+][euvxE]*o (pipefail|errexit|nounset|xtrace) |[-+][aeuvxE]+ )*"
)


class _JumpError(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, place: str, status: Status = True) -> None:
        self.kind, self.place, self.status = kind, place, status


def _split(items: list[Stage | str], signs: tuple[str, ...]) -> list[tuple[str, list[Stage | str]]]:
    runs: list[tuple[str, list[Stage | str]]] = [("", [])]
    for item in items:
        if isinstance(item, str) and item in signs:
            runs.append((item, []))
        else:
            runs[-1][1].append(item)
    return runs


def _merged(first: Values, second: Values, place: str) -> Values:
    def merge(name: str) -> list[str]:
        one, other = first.get(name), second.get(name)
        if one is not None and one == other:
            return one
        unknown = gap(place, f"which way this goes, which decides ${name}")
        return [unknown] * min(2, max(1, len(one or []), len(other or [])))

    return {name: merge(name) for name in first | second}


class _Follower:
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
        with suppress(_JumpError):
            yield
        variables.values, variables.inherited, self._functions, self._hidden, self._loops = saved

    def _branch(
        self, holds: Status, then: Callable[[], Status], otherwise: Callable[[], Status], place: str
    ) -> Status:
        if holds is not None:
            return then() if holds else otherwise()
        start, scope = self.variables.values, ({**self._functions}, {**(self._hidden or {})})
        ends = []
        for path in (then, otherwise):
            self.variables.values = {**start}
            try:
                status = path()
                ends.append((status, self.variables.values))
            except _JumpError as jump:  # what follows an `exit` is reached by the other path alone
                if jump.kind != "exit":
                    raise refusal(
                        place, f"only a run would tell if `{jump.kind}` is reached"
                    ) from jump
            if scope != (self._functions, self._hidden or {}):
                raise refusal(place, "only a run would tell what this defines")
        if not ends:
            raise _JumpError("exit", place)
        self.variables.values = _merged(ends[0][1], ends[-1][1], place)
        return ends[0][0] if ends[0][0] == ends[-1][0] else None

    def _block(self, nodes: list[Node]) -> Status:
        status: Status = True
        for node, is_background in self._script.statements(nodes):
            if is_background:
                with self._subshell():
                    self._chain(node)
            status = is_background or self._chain(node)
        return status

    def _chain(self, node: Node) -> Status:
        (_, first), *rest = _split(self._script.in_order(node), ("&&", "||"))
        status = self._pipeline(first)
        for sign, items in rest:
            goes_on = sign == "&&"
            status = self._branch(
                status if goes_on else negated(status),
                partial(self._pipeline, items),
                partial(bool, not goes_on),
                self._script.place(node),
            )
        return status

    def _pipeline(self, items: list[Stage | str]) -> Status:
        if items[0] == "!":
            return negated(self._pipeline(items[1:]))
        stages = [item for item in items if isinstance(item, Stage)]
        if len(stages) == 1:
            return self._command(stages[0])
        for stage in stages:
            with self._subshell():
                self._command(stage)
        return None

    def _command(self, stage: Stage) -> Status:
        node, script = stage.node, self._script
        self._commands += 1
        if self._commands > _MOST_COMMANDS:
            raise RecursionError
        if stage.more and node.type != "command":
            raise script.refuse(node)
        match node.type, node.children[0].type:
            case "command" | "unset_command", _:
                return self._simple(node, stage.more)
            case "variable_assignment" | "variable_assignments", _:
                self._assign(parts(node) if node.type.endswith("s") else [node])
                return None if re.search(r"\$\((?!\()|`", script.text(node)) else True
            case "declaration_command", _:
                return self._declare(node)
            case "test_command", "[":
                return self._builtin(self._fields(script.words(script.terms(node))), node)
            case "test_command", "[[":
                return self._condition(script.words(script.terms(node)[1:-1], span_lines=True))
            case "compound_statement", "((":
                number = self.variables.calculate(script.word(node.children[1:-1] or [node]))
                return None if gap_in(number) else number != "0"
            case "compound_statement", "{":
                return self._block(node.children)
            case "subshell", _:
                with self._subshell():
                    self._block(node.children)
            case "if_statement", _:
                return self._if(node.children)
            case "case_statement", _:
                subject, items = self._before_and_after(node, "in")
                [word] = script.words(subject[1:])
                return self._case(
                    self.variables.text(word), [n for n in items if n.type == "case_item"]
                )
            case ("for_statement", "for") | ("while_statement", _):
                self._loop(node)
            case "function_definition", _ if len(parts(node)) == 2:
                self._functions[script.text(parts(node)[0])] = script, parts(node)[1]
                return True
            case "redirected_statement", _:  # it only makes a file
                pass
            case _:
                raise script.refuse(node)
        return None

    @staticmethod
    def _before_and_after(node: Node, keyword: str) -> tuple[list[Node], list[Node]]:
        at = [child.type for child in node.children].index(keyword)
        return node.children[:at], node.children[at + 1 :]

    def _if(self, nodes: list[Node]) -> Status:
        """From an `if`, `elif`, `else` or `fi` on."""
        if nodes[0].type.endswith("_clause"):
            nodes = nodes[0].children + nodes[1:]
        kinds = [node.type for node in nodes]
        if "then" not in kinds:
            return self._block(nodes)
        then = kinds.index("then")
        end = next(
            at for at, kind in enumerate(kinds) if kind in ("elif_clause", "else_clause", "fi")
        )
        return self._branch(
            self._block(nodes[:then]),
            partial(self._block, nodes[then:end]),
            partial(self._if, nodes[end:]),
            self._script.place(nodes[0]),
        )

    def _case(self, text: str, items: list[Node]) -> Status:
        if not items:
            return True
        head, body = self._before_and_after(items[0], ")")
        if body and body[-1].type in (";&", ";;&"):
            raise self._script.refuse(items[0])
        holds: Status = False
        for _, nodes in groupby(head, lambda node: node.type in ("|", "(")):
            for word in self._script.words(node for node in nodes if node.type not in ("|", "(")):
                holds = either(holds, matches(text, self.variables.pattern(word)))
        rest = partial(self._case, text, items[1:])
        return self._branch(holds, partial(self._block, body), rest, self._script.place(items[0]))

    def _turns(self, loop: Node) -> Iterator[None]:
        script, place = self._script, self._script.place(loop)
        if loop.type == "while_statement":
            while (holds := self._block(loop.children[:-1])) == (loop.children[0].type == "while"):
                yield
            if holds is None:
                raise refusal(place, "only a run would tell when this loop ends")
            return
        values = self.variables.values["@"]
        if loop.children[2].type == "in":
            values = self._fields(
                script.words(n for n in loop.children[3:-1] if n.type not in (";", "comment"))
            )
        for value in values:
            require_known(value, f"the loop at {place}")
            self._set(script.text(loop.children[1]), value)
            yield

    def _loop(self, loop: Node) -> None:
        self._loops += 1
        try:
            for _ in self._turns(loop):
                try:
                    self._block(loop.children[-1].children)
                except _JumpError as jump:
                    if jump.kind != "continue":
                        raise
        except _JumpError as jump:
            if jump.kind == "continue":  # in the loop's own test
                raise self._script.refuse(loop) from jump
            if jump.kind != "break":
                raise
        finally:
            self._loops -= 1

    def _condition(self, words: list[Word]) -> Status:
        """What `[[ … ]]` holds."""
        signs = [word.text for word in words]
        if any(re.search(rb"\$\{[^}]*=", sign) for sign in signs):
            raise refusal(words[0].place, "lfc does not follow an assignment within a test")
        if b"(" in signs or b"=~" in signs:
            return None
        for sign, combine in ((b"||", either), (b"&&", both)):
            if sign in signs:
                at = signs.index(sign)
                return combine(self._condition(words[:at]), self._condition(words[at + 1 :]))
        match signs:
            case [b"!", _, *_]:
                return negated(self._condition(words[1:]))
            case [_, b"=" | b"==" | b"!=" as sign, _]:
                holds = matches(self.variables.text(words[0]), self.variables.pattern(words[2]))
                return negated(holds) if sign == b"!=" else holds
            case (
                [_]
                | [b"-n" | b"-z", _]
                | [_, b"-eq" | b"-ne" | b"-lt" | b"-le" | b"-gt" | b"-ge", _]
            ):
                return outcome_of_test([self.variables.text(word) for word in words])
        return None

    def _fields(self, words: list[Word]) -> list[str]:
        return [field for word in words for field in self.variables.fields(word)]

    def _set(self, name: str, text: str) -> None:
        self.variables.values[name] = [text, *self.variables.values.get(name, [])[1:]]

    def _assignment(self, node: Node, rest: list[Node]) -> tuple[str, list[str]]:
        """`rest` are any further nodes of its word."""
        script, variables = self._script, self.variables
        name, sign, *value = node.children
        key, place = script.text(name), script.place(node)
        if (
            not re.fullmatch(NAME, key)
            or key == "IFS"
            or (value and value[0].start_byte > sign.end_byte)
        ):
            raise script.refuse(node)
        old, appends = variables.lookup(key, place), sign.type == "+="
        if value and value[0].type == "array":
            words = script.words(parts(value[0]), span_lines=True)
            if rest or any(re.match(rb"\[.*\]\+?=", word.text) for word in words):
                raise script.refuse(node)
            items = (old if appends else []) + self._fields(words)
            if len(items) > _MOST_COMMANDS:
                raise RecursionError
            return key, items
        text = variables.text(script.word(value + rest)) if value + rest else ""
        return key, ["".join(old[:1]) * appends + text, *old[1:]]

    def _assignments(self, nodes: list[Node]) -> Iterator[tuple[str, list[str]]]:
        for first, *rest in self._script.runs(nodes):
            if first.type != "variable_assignment":
                raise self._script.refuse(first)
            yield self._assignment(first, rest)

    def _assign(self, nodes: list[Node]) -> None:
        for name, value in self._assignments(nodes):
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
        try:
            with (
                self._setting("@", given),
                self._setting("BASH_SOURCE", [gap(name, "$BASH_SOURCE")]),
            ):
                return self._follow_in(*self._functions[name])
        except _JumpError as jump:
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
        if any(
            run[0].type == "variable_assignment" and run[1:] for run in script.runs(node.children)
        ):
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
                raise _JumpError(kind, place)
            case ["return", *code] if self._hidden is not None:
                raise _JumpError("return", place, {"0": True, "1": False}.get("".join(code)))
            case ["exit", *_]:
                raise _JumpError("exit", place)
            case ["cd" | "pushd" | "popd", *rest]:
                folder = os.path.normpath(os.path.join(self.variables.first("PWD", place), *rest))
                is_known = words[0] == "cd" and len(rest) == 1 and os.path.isdir(folder)
                values["PWD"] = [
                    folder if is_known else gap(place, "the folder that this leads to")
                ]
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
                    raise _JumpError("exit", place)
            case [name, *_] if (
                name in _UNFOLLOWED or name == "printf" or re.match(rf"{NAME}\+?=", name)
            ):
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
        if describes_model(words):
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
            case ["dirname", path] if not gap_in(path) and re.fullmatch(
                r"/?([^-/][^/]*/)*[^-/][^/]*", path
            ):
                return os.path.dirname(path) or "."
            case ["expr", a, "+" | "-" | "*" | "/" | "%" as sign, b] if is_decimal(
                a
            ) and is_decimal(b):
                return calculate(f"{a} {sign} {b}", str, place)
        return ""


def find_launch(file: Path, given: list[str]) -> Launch:
    """`given` are the script's own arguments."""
    follower, hint = _Follower(file, given), f". If it hands them to another script, {WAY_OUT}"
    try:
        follower.follow_file(file)
    except _JumpError as jump:
        hint = f". It exits at {jump.place}"
    except RecursionError as error:
        raise refusal(str(file), "it nests or repeats without end") from error
    notes = []
    if unset := ", ".join(f"${name}" for name in follower.variables.unset):
        notes.append(f"not set in the script, after its name or in the environment: {unset}")
    launch = only_launch(follower.launches, file, "\n  ".join([hint, *notes]))
    launch.notes = notes
    return launch
