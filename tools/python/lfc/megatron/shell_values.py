"""Bash's arithmetic, patterns and tests, and values that only running a script would give.

Such a value has a *gap* in its text, which says where it arose. Whatever is computed from a gap is
one too, and a test of one is neither true nor false.
"""

import ast
import operator
import re
from collections.abc import Callable

from lfc.megatron.shell_syntax import refusal

Status = bool | None  # None where only running would tell
Piece = tuple[str, bool]  # of a word: its text, and whether that is quoted

_MARK = "\ue000"  # for private use, so it means nothing to the parser
_GAP = re.compile(f"{_MARK}((?:[0-9a-f]{{2}})+){_MARK}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in "eq ne lt le gt ge".split()}  # noqa: SIM905
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (-1 if a * b < 0 else 1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else 2**63,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def gap(place: str, what: str) -> str:
    cause = f"{place}: only a run would tell {' '.join(what.split())[:80]}"
    return _MARK + cause.encode(errors="replace").hex() + _MARK


def gap_in(*texts: str) -> str:
    """The first, or nothing."""
    return next((found[0] for text in texts if (found := _GAP.search(text))), "")


def shown(text: str) -> str:
    return _GAP.sub("…", text)


def require_known(text: str, user: str) -> None:
    if found := _GAP.search(text):
        cause = bytes.fromhex(found[1]).decode(errors="replace")
        place, _, what = cause.partition(": only")
        raise refusal(place, f"only{what}, and {user} depends on that")


def is_decimal(text: str) -> bool:
    return bool(_DECIMAL.fullmatch(text))


def calculate(text: str, value_of: Callable[[str], str], place: str) -> str:
    """Takes the operators that have one meaning and one precedence in Bash and in Python."""
    unfollowed = refusal(place, f"lfc does not follow the arithmetic `{shown(text).strip()[:60]}`")
    if re.search(r"\+\+|--|(?<![=!<>])=(?!=)|<<=|>>=", text):
        raise unfollowed
    if unknown := gap_in(text, *map(value_of, re.findall(r"[A-Za-z_]\w*", text))):
        return unknown

    def number(word: re.Match[str]) -> str:
        digits = word[0] if word[0][0].isdigit() else value_of(word[0]) or "0"
        if not is_decimal(digits):
            raise unfollowed
        return f"({digits})"

    def evaluate(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(result)):
                pass
            case ast.UnaryOp(ast.USub(), ast.Constant() | ast.UnaryOp() as inner):
                result = -evaluate(inner)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                result = int(_OPERATORS[type(sign)](evaluate(left), evaluate(right)))
            case _:
                raise unfollowed
        if abs(result) >= 2**63:
            raise unfollowed
        return result

    if not re.fullmatch(r"[-+*/%()<>=!\w \t\n]*", text, re.ASCII):
        raise unfollowed
    try:
        formula = " ".join(re.sub(r"\w+", number, text).split())
        return str(evaluate(ast.parse(formula, mode="eval").body))
    except (SyntaxError, KeyError, ZeroDivisionError, MemoryError) as error:
        raise unfollowed from error


def pattern_of(pieces: list[Piece]) -> re.Pattern[str] | None:
    """None unless its only wildcards are a few `*` and `?`."""
    loose = "".join(text for text, is_quoted in pieces if not is_quoted)
    if re.search(r"[\[(\\]", loose) or loose.count("*") > 3 or gap_in(*(t for t, _ in pieces)):
        return None
    wildcards = {"*": ".*", "?": "."}
    letters = ((each, is_quoted) for text, is_quoted in pieces for each in text)
    parts = (wildcards[c] if c in "*?" and not quoted else re.escape(c) for c, quoted in letters)
    return re.compile("".join(parts), re.DOTALL)


def matches(text: str, pieces: list[Piece]) -> Status:
    pattern = pattern_of(pieces)
    return None if pattern is None or gap_in(text) else bool(pattern.fullmatch(text))


def negated(status: Status) -> Status:
    return None if status is None else not status


def both(first: Status, second: Status) -> Status:
    return False if False in (first, second) else first and second


def either(first: Status, second: Status) -> Status:
    return negated(both(negated(first), negated(second)))


def outcome_of_test(words: list[str]) -> Status:
    """Of `test`. One of a file depends on the machine, and so has none."""
    if gap_in(*words):
        return None
    match words:
        case [] | [_] | ["-n", _]:
            return any(words[-1:])
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (left == right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS:
            known = is_decimal(left) and is_decimal(right)
            return _COMPARISONS[sign](int(left), int(right)) if known else None
        case ["!", *rest] if len(rest) <= 3 and not {"-a", "-o"} & {*rest}:
            return negated(outcome_of_test(rest))
        case [_, _, _, "-a" | "-o" as sign, _, _, _] if not {"!", "("} & {*words}:
            first, second = outcome_of_test(words[:3]), outcome_of_test(words[4:])
            if first is not None and second is not None:  # an error in either fails the whole
                return first and second if sign == "-a" else first or second
    return None
