"""Reads pickles without running them.

A pickle names classes and functions to call. None is ever imported: a name on the caller's list
gets the caller's function, and any other a `Record`, which only remembers what it was given.
"""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any, Self


class Record:
    """An object of the class `source`, or the result of the function of that name."""

    source = ""
    given: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *given: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.given = given
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return self.source

    def _take_items(self, *_: Any) -> None:
        """Its class may be a container."""

    __setitem__ = append = extend = add = _take_items


class Table(dict[Any, Any]):
    """Unlike a dict, it takes the attributes that a module's state has."""


def _fresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pickle can set attributes of what it names, so it never gets the function itself."""
    return lambda *given: function(*given)


_CONTAINERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": Table,
    "collections.defaultdict": lambda *_: Table(),
    "builtins.set": set,
    "__builtin__.set": set,
}


def unpickle(
    file: IO[bytes],
    functions: Mapping[str, Callable[..., Any]],
    find_storage: Callable[[Any], Any] | None = None,
) -> Any:
    allowed = {**_CONTAINERS, **functions}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            source = f"{module}.{name}"
            if source in allowed:
                return _fresh(allowed[source])
            return type("Record", (Record,), {"source": source})

        def persistent_load(self, identity: Any) -> Any:
            return find_storage(identity) if find_storage else super().persistent_load(identity)

    return Unpickler(file).load()
