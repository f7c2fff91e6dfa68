"""Reads a list in a table's cell: JSON, or as pandas has Python and NumPy print it."""

import ast
import io
import json
import tokenize
import warnings
from contextlib import suppress
from typing import Any

from lfc.data.records import RecordError

CONSTANTS = ("None", "True", "False", "nan", "...")


class WithoutNumpy(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(None) if node.id == "nan" else node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value is ...:
            raise RecordError(
                "NumPy wrote ... for a list's middle; save the table as JSONL or Parquet"
            )
        return node

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        return ast.List([self.visit(item) for item in node.elts])

    def visit_Set(self, node: ast.Set) -> ast.AST:
        raise ValueError("a set is no field's value")


def with_commas(text: str) -> str:
    """NumPy prints an array with none, and Python would join two strings that have none."""
    words, after_value = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if word := token.string.strip():
            is_atom = token.type in (tokenize.STRING, tokenize.NUMBER) or word in CONSTANTS
            if after_value and (is_atom or word in ("[", "{", "(", "-", "array")):
                words.append(",")
            words.append(word)
            after_value = is_atom or word in ("]", "}", ")")
    return " ".join(words)


def parse_cell(cell: str) -> Any:
    """None unless it is a list or an object. Nothing in it is run."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    faults = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError)
    with suppress(*faults), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(WithoutNumpy().visit(ast.parse(with_commas(cell), mode="eval")))
        return value if isinstance(value, list | dict) else None
    return None
