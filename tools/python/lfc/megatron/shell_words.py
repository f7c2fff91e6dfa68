"""Expands a script's words as Bash does, or to gaps."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator

from tree_sitter import Node

from lfc.megatron.shell_syntax import Word, refusal
from lfc.megatron.shell_values import Piece, calculate, gap, gap_in, pattern_of

NAME = r"[A-Za-z_][A-Za-z0-9_]*"

_LONGEST_WORD = 1 << 17
_BASHS_OWN = re.compile(
    r"[-?$!_]|BASH(?!_SOURCE$).*|S?RANDOM|SECONDS|EPOCH.*|LINENO|FUNCNAME|PIPESTATUS|OLDPWD|OPTIND"
    r"|HOSTNAME|(HOST|OS|MACH)TYPE|E?UID|PPID|GROUPS|SHLVL|SHELLOPTS|DIRSTACK|IFS|PS4"
)
_PARAMETER = re.compile(
    rf"(?P<length>#(?=.))?(?P<name>{NAME}|[0-9]|[@*#])(?:\[(?P<index>[@*]|0|[1-9][0-9]?)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|\Z)".encode()
)
_TOKEN = re.compile(
    rf"""\\(?P<escaped>.)|(?P<nested>\$[{{(\[]|`)|\$(?P<name>{NAME}|[-0-9@*#?$!])|(?P<plain>.)"""
    .encode(),
    re.DOTALL,
)  # fmt: skip
_QUOTED = re.compile(rb"""\\.|'[^']*'|"(\\.|[^"\\])*"|\$\{[^{}]*\}""", re.DOTALL)
_BREAK: Piece = ("\0", False)  # between an array's elements; no word can hold it


def _without_affix(text: str, operator: str, pattern: re.Pattern[str]) -> str:
    sizes = range(len(text) + 1)
    for size in reversed(sizes) if len(operator) == 2 else sizes:
        cut = size if operator[0] == "#" else len(text) - size
        affix, rest = (text[:cut], text[cut:]) if operator[0] == "#" else (text[cut:], text[:cut])
        if pattern.fullmatch(affix):
            return rest
    return text


def _part(word: Word, start: int, end: int) -> Word:
    nested = {at - start: node for at, node in word.nested.items()}
    return Word(word.text[start:end], nested, word.place)


class Variables:
    """Each is a list, as in Bash, and `@` holds the arguments."""

    def __init__(self, values: dict[str, list[str]], output_of: Callable[[Node], str]) -> None:
        self.values, self._output_of = values, output_of
        self.unset: dict[str, None] = {}  # those that were read all the same
        self.inherited = ""  # a gap, in a shell whose environment is not known

    def lookup(self, name: str, place: str) -> list[str]:
        if _BASHS_OWN.fullmatch(name):
            return [gap(place, f"${name}")]
        return self.values.get(name, [self.inherited] * 2 if self.inherited else [])

    def first(self, name: str, place: str) -> str:
        return "".join(self.lookup(name, place)[:1])

    def assign(self, name: str, text: str) -> None:
        self.values[name] = [text, *self.values.get(name, [])[1:]]

    def calculate(self, word: Word) -> str:
        formula = self._joined(self._scan(word, is_quoted=True))
        return calculate(formula, lambda name: self.first(name, word.place), word.place)

    def _elements(self, name: str, index: str, place: str) -> list[str]:
        if name in "@*#" or (name.isdigit() and name != "0"):
            name, index = "@", str(int(name) - 1) if name.isdigit() else "@"
        values = self.lookup(name, place)
        if index in ("@", "*"):
            return values
        at = int(index or 0)
        unknown = gap_in(*values[:at])  # which may stand for any number of elements
        return [unknown] if unknown else values[at : at + 1]

    def _parameter(self, word: Word, is_quoted: bool) -> list[Piece]:
        """`word` is what the braces of a `${…}` hold."""
        source = os.fsdecode(word.text)
        unknown = [(gap(word.place, f"${{{source}}}"), is_quoted)]
        found = _PARAMETER.match(word.text)
        length, name, index, operator = map(os.fsdecode, found.groups(b"")) if found else [""] * 4
        is_list = name in ("@", "*") or index in ("@", "*")
        if not found or (operator and (length or is_list or name == "#" or "'" in source)):
            if re.search(r"=|\+\+|--", source):  # it may set a variable
                raise refusal(word.place, f"lfc does not follow `${{{source[:60]}}}`")
            return unknown
        values = self._elements(name, index, word.place)
        if gap_in(*values) and (length or operator or name == "#"):
            return [(gap_in(*values), is_quoted)]
        text, operand = "".join(values), _part(word, found.end(), len(word.text))
        if length or name == "#":
            count = len(values) if is_list or name == "#" else len(text)
            return [(str(count), is_quoted)] if text.isascii() else unknown
        if is_list:
            if is_quoted and "*" in (name, index):
                return [(" ".join(values), True)]
            return [piece for value in values for piece in (_BREAK, (value, is_quoted))][1:]
        if operator[:1] in ("#", "%"):
            pattern = pattern_of(list(self._scan(operand, is_quoted=False)))
            return [(_without_affix(text, operator, pattern), is_quoted)] if pattern else unknown
        is_set = bool(text if operator.startswith(":") else values)
        if operator and is_set == operator.endswith("+"):
            if operator.endswith("?"):
                raise refusal(word.place, f"${name} is not set, and the script stops there")
            if re.search(rb"[\\~]", operand.text) or (is_quoted and b'"' in operand.text):
                pieces = unknown
            else:
                pieces = list(self._scan(operand, is_quoted))
            if not operator.endswith("="):
                return pieces
            if index or not re.fullmatch(NAME, name):
                raise refusal(word.place, f"lfc does not follow `${{{source[:60]}}}`")
            text = self._joined(pieces)
            self.assign(name, text)
        elif not values and not operator:
            self.unset[name] = None
        return [("" if operator.endswith("+") else text, is_quoted)]

    def _nested(self, word: Word, start: int, is_quoted: bool) -> tuple[list[Piece], int]:
        if not (node := word.nested.get(start)):
            raise refusal(word.place, "lfc cannot parse this")
        end = start + len((node.text or b"").lstrip(b" \t\n\\"))
        source = word.text[start:end]
        if source.startswith(b"${"):
            return self._parameter(_part(word, start + 2, end - 1), is_quoted), end
        for opening, closing in ((b"$((", b"))"), (b"$[", b"]")):
            if source.startswith(opening) and source.endswith(closing):
                inner = _part(word, start + len(opening), end - len(closing))
                return [(self.calculate(inner), is_quoted)], end
        output = self._output_of(node) or gap(word.place, f"the output of {os.fsdecode(source)}")
        return [(output, is_quoted)], end

    def _scan(self, word: Word, is_quoted: bool, *, is_whole: bool = False) -> Iterator[Piece]:
        """Blanks split a word that `is_whole` only if they come from an expansion."""
        text, at, opened = word.text, 0, None
        while token := _TOKEN.match(text, at):
            start, at = token.span()
            inside, plain = is_quoted or opened is not None, token["plain"]
            if token["nested"]:
                pieces, at = self._nested(word, start, inside)
                yield from pieces
            elif token["name"] and re.match(rb"(\\\n)+\w", text[at:]):
                yield gap(word.place, "a name that goes on in the next line"), inside
            elif token["name"]:
                yield from self._parameter(_part(word, start + 1, at), inside)
            elif escaped := token["escaped"]:
                if escaped != b"\n":
                    keeps_backslash = inside and escaped not in b'$`"\\'
                    yield os.fsdecode(token[0] if keeps_backslash else escaped), True
            elif plain == b'"':
                # "$@" is no word at all if there are no arguments.
                is_list = re.fullmatch(rb"\$@|\$\{(@|\w+\[@\])\}", text[opened:start])
                if opened is not None and not is_list:
                    yield "", True
                opened = at if opened is None else None
            elif plain == b"'" and not inside and (end := text.find(b"'", at)) >= 0:
                yield os.fsdecode(text[at:end]), True
                at = end + 1
            elif plain == b"~" and start == 0 and not inside and text[1:2] in b"/":
                yield self.first("HOME", word.place) or gap(word.place, "~"), True
            elif plain == b"~" and not inside and text[start - 1 : start] in b"=:":
                yield gap(word.place, "~"), True
            elif is_whole and not inside and plain in b" \t\n;&|<>()'":
                raise refusal(word.place, f"lfc does not follow `{os.fsdecode(text[:60])}`")
            elif plain == b"$" and (
                text[at : at + 1] == b"\\" or (not inside and text[at : at + 1] in (b"'", b'"'))
            ):
                yield gap(word.place, os.fsdecode(text)), True
            else:
                yield os.fsdecode(plain), inside
        if opened is not None:
            raise refusal(word.place, "lfc cannot parse this")

    @staticmethod
    def _joined(pieces: Iterable[Piece]) -> str:
        """Characters are scanned a byte at a time, so they are decoded again."""
        text = "".join(text for text, _ in pieces).replace("\0", " ")
        if len(text) > _LONGEST_WORD:
            raise RecursionError
        return os.fsdecode(os.fsencode(text))

    def text(self, word: Word) -> str:
        """As in an assignment, which splits nothing."""
        return self._joined(self._scan(word, is_quoted=False, is_whole=True))

    def pattern(self, word: Word) -> list[Piece]:
        pieces = list(self._scan(word, is_quoted=False))
        is_simple = word.text.isascii() and _BREAK not in pieces
        return pieces if is_simple else [(gap(word.place, "this pattern"), True)]

    def fields(self, word: Word) -> list[str]:
        if re.search(rb"\{.*(,|\.\.).*\}", _QUOTED.sub(b"", word.text)):
            cause = f"lfc does not expand the braces of `{os.fsdecode(word.text[:60])}`"
            raise refusal(word.place, cause)
        runs: list[list[Piece]] = [[]]
        for text, is_quoted in self._scan(word, is_quoted=False, is_whole=True):
            for at, part in enumerate([text] if is_quoted else re.split(r"[ \t\n\0]+", text)):
                if at > 0:
                    runs.append([])
                if part or is_quoted:
                    runs[-1].append((part, is_quoted))
        if len(runs) > _LONGEST_WORD:
            raise RecursionError
        return [self._unless_files(run, word.place) for run in runs if run]

    def _unless_files(self, pieces: list[Piece], place: str) -> str:
        """A pattern that matches no file stands for itself."""
        text, folder = self._joined(pieces), self.first("PWD", place)
        is_pattern = any(re.search(r"[*?[]", each) for each, is_quoted in pieces if not is_quoted)
        if is_pattern and (gap_in(folder) or any(glob.iglob(text, root_dir=folder))):
            return gap(place, f"the files that match {text}")
        return text
