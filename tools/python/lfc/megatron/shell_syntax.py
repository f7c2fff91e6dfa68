"""A script's syntax, as tree-sitter parses it, and a refusal wherever Bash would parse otherwise.

tree-sitter is made for editors. It cuts some words in two, joins some lines, and nests `&&`, `|`
and redirections in its own way. So words are taken from the source, and operators in their order.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from lfc import InputError

_BASH = Language(tree_sitter_bash.language())
_NESTED = ("expansion", "command_substitution", "arithmetic_expansion", "process_substitution")
_OF_HEREDOCS = ("heredoc_start", "heredoc_body", "heredoc_end", "file_descriptor")
_ON_ONE_LINE = ("command", "variable_assignments", "declaration_command", "unset_command")
_LINE_END = re.compile(rb"([ \t]|\\\n)*([ \t]#.*)?\n")

WAY_OUT = "add --run, which runs the script in Bash with stand-ins for its launchers"


def refusal(place: str, cause: str) -> InputError:
    return InputError(f"{place}: {cause}; {WAY_OUT}")


@dataclass
class Word:
    """`nested` has each `${…}`, `$(…)` and the like, by its offset in `text`."""

    text: bytes
    nested: dict[int, Node]
    place: str


@dataclass
class Stage:
    """A command of a pipeline. `more` are its words that follow a redirection."""

    node: Node
    more: list[Node]


def parts(node: Node) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"]


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _descendants(child)


def _parse(source: bytes) -> Node:
    """The parser gets a copy that has the same offsets, and nothing that is known to mislead it."""
    # To the structure, `$name` is so many letters.
    letters = re.sub(rb"(?<![\\$])\$[\w#@*?]", b"__", source)
    while True:
        root, ended = Parser(_BASH).parse(letters).root_node, bytearray(letters)
        for node in _descendants(root):
            for child in node.children[:-1] if node.type in _ON_ONE_LINE else []:
                end = _LINE_END.match(letters, child.end_byte)
                line = letters[letters.rfind(b"\n", 0, child.end_byte) + 1 : child.end_byte]
                if end and child.type != "comment" and b"<<" not in line:
                    ended[end.start() : end.end()] = b";".ljust(len(end[0]))
        if ended == letters:
            return root
        letters = bytes(ended)


class Script:
    def __init__(self, text: str, name: str, *, has_lines: bool = True) -> None:
        self._name, self._has_lines = name, has_lines
        self._source = text.encode(errors="surrogateescape") + b"\n"
        self.root = _parse(self._source)
        for node in _descendants(self.root) if self.root.has_error else []:
            if node.is_error or node.is_missing:
                raise refusal(self.place(node), "lfc cannot parse this")

    def place(self, node: Node) -> str:
        line = self._source.count(b"\n", 0, node.start_byte) + 1
        return f"{self._name}:{line}" if self._has_lines else self._name

    def text(self, node: Node) -> str:
        return self._source[node.start_byte : node.end_byte].decode(errors="surrogateescape")

    def refuse(self, node: Node) -> InputError:
        line = self.text(node).strip().partition("\n")[0]
        return refusal(self.place(node), f"lfc does not follow `{line[:60]}`")

    def word(self, nodes: list[Node]) -> Word:
        start = nodes[0].start_byte
        nested = {
            each.end_byte - len((each.text or b"").lstrip(b" \t\n\\")) - start: each
            for node in nodes
            for each in _descendants(node)
            if each.type in _NESTED
        }
        return Word(self._source[start : nodes[-1].end_byte], nested, self.place(nodes[0]))

    def _between(self, first: Node, second: Node) -> bytes:
        return self._source[first.end_byte : second.start_byte].replace(b"\\\n", b"")

    def runs(self, nodes: Iterable[Node], *, span_lines: bool = False) -> list[list[Node]]:
        """The nodes of each word."""
        runs: list[list[Node]] = []
        for node in nodes:
            between = self._between(runs[-1][-1], node) if runs else b" "
            if not re.fullmatch(rb"(\s|#.*\n)*" if span_lines else rb"[ \t]*", between):
                raise self.refuse(node)
            if between:
                runs.append([node])
            else:
                runs[-1].append(node)
        return runs

    def words(self, nodes: Iterable[Node], *, span_lines: bool = False) -> list[Word]:
        return [self.word(run) for run in self.runs(nodes, span_lines=span_lines)]

    def statements(self, nodes: list[Node]) -> Iterator[tuple[Node, bool]]:
        """Each statement among `nodes`, and whether it runs in the background."""
        for node in nodes:
            if node.is_named and node.type != "comment":
                # What the parser skips at a command's end may be a word to Bash, as in `\ `.
                rest = re.compile(rb"(?:[ \t]|\\\n)*(.?)").match(self._source, node.end_byte)
                ends_line = self._source[node.end_byte - 1] in b"\n;"
                if rest and rest[1] not in b";&#)}`" and not ends_line:
                    raise self.refuse(node)
                yield node, node.next_sibling is not None and node.next_sibling.type == "&"

    def _redirection(self, node: Node) -> list[Node]:
        if re.search(r"\$\{[^}]*=|\$\(\(|\$\[", self.text(node)):  # it may set a variable
            raise self.refuse(node)
        if node.type == "file_redirect":
            runs = self.runs(node.children_by_field_name("destination"))
            return [each for run in runs[1:] for each in run]
        if node.type == "heredoc_redirect":
            for each in parts(node):
                if each.type not in _OF_HEREDOCS and (
                    each.type != "file_redirect" or self._redirection(each)
                ):
                    raise self.refuse(node)
        elif node.type != "herestring_redirect":
            raise self.refuse(node)
        return []

    def in_order(self, node: Node) -> list[Stage | str]:
        """A statement's commands, and the operators `&&`, `||`, `|` and `!` around them."""
        if node.type in ("list", "pipeline", "negated_command"):
            return [
                item
                for child in node.children
                if child.type != "comment"
                for item in (self.in_order(child) if child.is_named else [child.type])
            ]
        if node.type != "redirected_statement":
            return [Stage(node, [])]
        body = node.child_by_field_name("body")
        more = [word for each in parts(node) if each != body for word in self._redirection(each)]
        items = self.in_order(body) if body else []
        if not items or isinstance(items[-1], str):
            return [Stage(node, more)]
        items[-1].more += more
        return items

    def terms(self, test: Node) -> list[Node]:
        """The words and operators of a `[ … ]` or `[[ … ]]`."""
        return [
            term
            for child in test.children
            for term in (self.terms(child) if child.type.endswith("_expression") else [child])
        ]
