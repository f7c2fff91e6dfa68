"""Checks that each layer uses only those that it may, and that no includes or imports form a cycle.

    scripts/check_layers.py [ROOT]

Cycles are sought among files and among folders. docs/architecture.md has the layers.
"""

import ast
import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

COMPILER = ["dialects", "models", "passes", "codegen"]
# A file belongs to the longest of these folders that holds it.
MAY_USE = {
    "dialects": [],
    "models": ["dialects", "runtime/options"],
    "passes": ["dialects", "runtime/options"],
    "codegen": ["dialects", "runtime/artifact"],
    "runtime": [],
    "tools/lib": [*COMPILER, "runtime"],
    "tools": [*COMPILER, "runtime", "tools/lib"],
}
PYTHON = Path("tools/python")

Edge = tuple[Path, Path]


def includes(root: Path, file: Path) -> Iterator[Path]:
    for name in re.findall(r'^\s*#\s*include\s*["<](.+)[">]', (root / file).read_text(), re.M):
        yield Path(name)


def imports(root: Path, file: Path) -> Iterator[Path]:
    """Those within functions too. To import a package's module is not to use the package."""

    def module(name: str) -> Path | None:
        stem = PYTHON.joinpath(*name.split("."))
        found = [stem.with_suffix(".py"), stem / "__init__.py"]
        return next((path for path in found if (root / path).is_file()), None)

    for node in ast.walk(ast.parse((root / file).read_text())):
        if isinstance(node, ast.Import):
            yield from filter(None, (module(alias.name) for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(PYTHON).parts[: -node.level] if node.level else ()
            base = ".".join(filter(None, [*package, node.module]))
            names = (module(f"{base}.{alias.name}") or module(base) for alias in node.names)
            yield from filter(None, names)


def edges_of(root: Path) -> list[Edge]:
    readers = {".h": includes, ".cpp": includes, ".cu": includes, ".py": imports}
    files = {path.relative_to(root) for layer in MAY_USE for path in (root / layer).rglob("*")}
    return [
        (file, used)
        for file in sorted(files)
        if file.suffix in readers
        for used in readers[file.suffix](root, file)
    ]


def trespasses(edges: list[Edge]) -> Iterator[str]:
    for file, used in edges:
        layer = max((name for name in MAY_USE if file.is_relative_to(name)), key=len)
        is_ours = any(used.is_relative_to(name) for name in MAY_USE)
        allowed = [layer, *MAY_USE[layer]]
        if is_ours and not any(used.is_relative_to(name) for name in allowed):
            yield f"{file} uses {used}, but {layer} may use only: {', '.join(allowed)}"
        if layer == "runtime" and used.parts[0] in ("llvm", "llvm-c", "mlir"):
            yield f"{file} uses {used}, but the runtime has no LLVM"


def cycles(kind: str, edges: dict[Edge, Edge]) -> Iterator[str]:
    """`edges` has an example for each. A cycle that is reported loses an edge, to show the next."""
    while True:
        sorter: TopologicalSorter[Path] = TopologicalSorter()
        for user, used in edges:
            sorter.add(used, user)
        try:
            sorter.prepare()
            return
        except CycleError as error:
            cycle = list(pairwise(error.args[1]))
        yield f"a cycle of {kind}:" + "".join("\n  {} uses {}".format(*edges[e]) for e in cycle)
        del edges[cycle[0]]


def folder_of(file: Path) -> Path:
    """The modules at the top of the Python package lie above and below its packages, so each is
    a folder of its own."""
    return file if file.parent == PYTHON / "lfc" else file.parent


def problems(root: Path) -> list[str]:
    edges = edges_of(root)
    folders = {(folder_of(file), folder_of(used)): (file, used) for file, used in edges}
    return [
        *trespasses(edges),
        *cycles("files", {edge: edge for edge in edges if edge[0] != edge[1]}),
        *cycles("folders", {edge: why for edge, why in folders.items() if edge[0] != edge[1]}),
    ]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1] if sys.argv[1:] else "."))) or 0)
