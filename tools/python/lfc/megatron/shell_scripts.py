"""Follows a launch script to its training command, and runs none of its commands.

The flags are Bash's, or the script is refused. Where only a run could decide a test, both branches
are followed, and each variable in which they end up differing becomes a gap.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

from tree_sitter import Node

from lfc.megatron.launches import Launch, only_launch
from lfc.megatron.shell_builtins import MOST_COMMANDS, JumpError, Shell
from lfc.megatron.shell_syntax import WAY_OUT, Stage, Word, parts, refusal
from lfc.megatron.shell_values import (
    Status,
    both,
    either,
    gap,
    gap_in,
    matches,
    negated,
    outcome_of_test,
    require_known,
)

Values = dict[str, list[str]]


def _merged(first: Values, second: Values, place: str) -> Values:
    def merge(name: str) -> list[str]:
        one, other = first.get(name), second.get(name)
        if one is not None and one == other:
            return one
        unknown = gap(place, f"which way this goes, which decides ${name}")
        return [unknown] * min(2, max(1, len(one or []), len(other or [])))

    return {name: merge(name) for name in first | second}


class _Follower(Shell):
    """The control flow."""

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
            except JumpError as jump:  # what follows an `exit` is reached by the other path alone
                if jump.kind != "exit":
                    cause = f"only a run would tell if `{jump.kind}` is reached"
                    raise refusal(place, cause) from jump
            if scope != (self._functions, self._hidden or {}):
                raise refusal(place, "only a run would tell what this defines")
        if not ends:
            raise JumpError("exit", place)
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
        pipelines: list[list[Stage | str]] = [[]]  # each but the first starts with its && or ||
        for item in self._script.in_order(node):
            if item in ("&&", "||"):
                pipelines.append([])
            pipelines[-1].append(item)
        status = self._pipeline(pipelines[0])
        for sign, *items in pipelines[1:]:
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
        if self._commands > MOST_COMMANDS:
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
                items = [item for item in items if item.type == "case_item"]
                return self._case(self.variables.text(word), items)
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
        end = min(map(kinds.index, {"elif_clause", "else_clause", "fi"} & {*kinds}))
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
            listed = (node for node in loop.children[3:-1] if node.type not in (";", "comment"))
            values = self._fields(script.words(listed))
        for value in values:
            require_known(value, f"the loop at {place}")
            self.variables.assign(script.text(loop.children[1]), value)
            yield

    def _loop(self, loop: Node) -> None:
        self._loops += 1
        try:
            for _ in self._turns(loop):
                try:
                    self._block(loop.children[-1].children)
                except JumpError as jump:
                    if jump.kind != "continue":
                        raise
        except JumpError as jump:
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
            case [_] | [b"-n" | b"-z", _]:
                return outcome_of_test([self.variables.text(word) for word in words])
            case [_, b"-eq" | b"-ne" | b"-lt" | b"-le" | b"-gt" | b"-ge", _]:
                return outcome_of_test([self.variables.text(word) for word in words])
        return None


def find_launch(file: Path, given: list[str]) -> Launch:
    """`given` are the script's own arguments."""
    follower, hint = _Follower(file, given), f". If it hands them to another script, {WAY_OUT}"
    try:
        follower.follow_file(file)
    except JumpError as jump:
        hint = f". It exits at {jump.place}"
    except RecursionError as error:
        raise refusal(str(file), "it nests or repeats without end") from error
    notes = []
    if unset := ", ".join(f"${name}" for name in follower.variables.unset):
        notes.append(f"not set in the script, after its name or in the environment: {unset}")
    launch = only_launch(follower.launches, file, "\n  ".join([hint, *notes]))
    launch.notes = notes
    return launch
