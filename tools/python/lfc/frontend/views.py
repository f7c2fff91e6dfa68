"""PyTorch's tensors as views of a trace's nodes.

Each of a tensor's dimensions is a run of *factors*. A factor is the batch, the sequence, one of the
node's own dimensions, or else a mere repetition. Transposes, merges and expansions change only the
runs, so a node keeps the layout that it was computed in.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lfc.frontend import MixingError
from lfc.frontend.trace import Node, Shape, Trace, resized

# The sizes that a model is traced with: primes that its own dimensions are unlikely to have.
ROWS, LENGTH = 11, 47


@dataclass(frozen=True, eq=False)
class Factor:
    size: int


BATCH, SEQUENCE = Factor(ROWS), Factor(LENGTH)
TOKENS = (BATCH, SEQUENCE)
Run = tuple[Factor, ...]


def size_of(run: Sequence[Factor]) -> int:
    return math.prod(factor.size for factor in run)


def sizes_of(factors: Sequence[Factor]) -> Shape:
    return tuple(factor.size for factor in factors)


@dataclass(frozen=True)
class View:
    trace: Trace
    node: Node
    own: Run  # the node's dimensions, none of size 1
    dims: tuple[Run, ...]

    @staticmethod
    def of(trace: Trace, node: Node, leading: Sequence[Run] = ()) -> "View":
        """With the node's dimensions in their order, after the `leading` ones."""
        runs = [(Factor(size),) if size > 1 else () for size in node.shape]
        own = tuple(itertools.chain(*runs))
        return View(trace, trace.reshape(node, sizes_of(own)), own, (*leading, *runs))

    @property
    def shape(self) -> Shape:
        return tuple(size_of(run) for run in self.dims)

    def with_dims(self, dims: Sequence[Run]) -> "View":
        return replace(self, dims=tuple(dims))

    def is_repeat(self, factor: Factor) -> bool:
        return factor not in self.own and factor not in TOKENS

    def arranged(self, factors: Sequence[Factor], per_token: bool = False) -> Node:
        """The node with these dimensions, which include all of its own."""
        dims = [factors.index(factor) for factor in self.own]
        return self.trace.broadcast(self.node, dims, sizes_of(factors), per_token)

    def _substituted(self, old: Run, new: Run) -> "View":
        """`old` are neighbours in a run, and have as many elements as `new`."""
        if any(factor in TOKENS for factor in old):
            raise MixingError

        def swap(run: Run) -> Run:
            if old[0] not in run:
                return run
            first = run.index(old[0])
            return (*run[:first], *new, *run[first + len(old) :])

        dims = tuple(map(swap, self.dims))
        places = [self.own.index(factor) for factor in old if factor in self.own]
        if not places:
            return self.with_dims(dims)
        before = [factor for factor in self.own[: max(places)] if factor not in old]
        order = (*before, *old, *self.own[max(places) + 1 :])
        own = swap(order)
        return View(self.trace, self.trace.reshape(self.arranged(order), sizes_of(own)), own, dims)

    def merged(self, dim: int) -> "View":
        """With at most one factor for that dimension."""
        run = self.dims[dim]
        return self._substituted(run, (Factor(size_of(run)),)) if len(run) > 1 else self

    def parted(self, dim: int, sizes: Sequence[int]) -> "View":
        """With one dimension for each of `sizes` in the place of that one."""
        view = self
        for size in sizes[:-1]:
            count = 0
            while (missing := size // size_of(view.dims[dim][:count])) > 1:
                head, *rest = view.dims[dim][count:]
                if missing % head.size == 0:
                    count += 1
                elif (common := math.gcd(missing, head.size)) > 1:
                    view = view._substituted((head,), (Factor(common), Factor(head.size // common)))
                else:
                    view = view._substituted((head, rest[0]), (Factor(head.size * rest[0].size),))
            run = view.dims[dim]
            view = view.with_dims(
                [*view.dims[:dim], run[:count], run[count:], *view.dims[dim + 1 :]]
            )
            dim += 1
        return view

    def reshaped(self, shape: Sequence[int]) -> "View":
        flat = self.with_dims([tuple(itertools.chain(*self.dims))])
        return flat.parted(0, shape) if shape else flat.with_dims([])

    def refined(self, dim: int, sizes: Sequence[int]) -> "View":
        """With factors of just these sizes in that dimension."""
        view = self.parted(dim, sizes)
        end = dim + len(sizes)
        for each in range(dim, end):
            view = view.merged(each)
        run = tuple(itertools.chain(*view.dims[dim:end]))
        return view.with_dims([*view.dims[:dim], run, *view.dims[end:]])

    def padded(self, rank: int) -> "View":
        return self.with_dims([()] * (rank - len(self.dims)) + list(self.dims))

    def expanded(self, shape: Sequence[int]) -> "View":
        runs = zip(self.padded(len(shape)).dims, shape, strict=True)
        return self.with_dims([run or ((Factor(size),) if size > 1 else ()) for run, size in runs])

    def real(self, dim: int) -> "View":
        """With that dimension as one of the node's, unless its size is 1."""
        view = self.merged(dim)
        if not view.dims[dim] or (factor := view.dims[dim][0]) in view.own:
            return view
        if factor in TOKENS:
            raise MixingError
        earlier = [each for run in view.dims[:dim] for each in run if each in view.own]
        place = max((view.own.index(each) + 1 for each in earlier), default=0)
        own = (*view.own[:place], factor, *view.own[place:])
        return View(self.trace, view.arranged(own), own, view.dims)

    def sliced(self, dim: int, start: int, size: int) -> "View":
        if size == self.shape[dim]:
            return self
        new: Run = (Factor(size),) if size > 1 else ()
        view = self
        if not all(map(self.is_repeat, self.dims[dim])):
            view = self.real(dim)
            place = view.own.index(view.dims[dim][0])
            own = (*view.own[:place], *new, *view.own[place + 1 :])
            node = self.trace.slice(view.node, place, start, size)
            view = View(self.trace, self.trace.reshape(node, sizes_of(own)), own, view.dims)
        return view.with_dims([*view.dims[:dim], new, *view.dims[dim + 1 :]])

    def reduced(self, kind: str, dims: Sequence[int]) -> "View":
        """Those dimensions stay, with size 1."""
        view = self
        for dim in dims:
            if not all(factor in self.own for factor in self.dims[dim]):
                view = view.real(dim)
        gone = [factor for dim in dims for factor in view.dims[dim]]
        node = self.trace.reduce(kind, view.node, [view.own.index(factor) for factor in gone])
        own = tuple(factor for factor in view.own if factor not in gone)
        runs = (() if dim in dims else run for dim, run in enumerate(view.dims))
        return View(self.trace, node, own, tuple(runs))

    def by_token(self, rank: int) -> Node:
        """The last `rank` dimensions as a node's. The others must be all tokens and no more."""
        view, first = self, len(self.dims) - rank
        leading = [factor for run in self.dims[:first] for factor in run]
        if size_of(leading) != ROWS * LENGTH or any(factor in self.own for factor in leading):
            raise MixingError
        return view.whole(first, per_token=True)

    def whole(self, first: int = 0, per_token: bool = False) -> Node:
        """The dimensions from `first` on as a node's, in their order."""
        factors = [factor for run in self.dims[first:] for factor in run]
        if any(factor in TOKENS for factor in factors):
            raise MixingError
        return self.trace.reshape(self.arranged(factors, per_token), self.shape[first:])


def _common_sizes(views: Sequence[View], dim: int) -> list[int]:
    """Factors that each of the views' can be cut into, or else just one."""
    ends = {max(view.shape[dim] for view in views)}
    for view in views:
        if not all(map(view.is_repeat, view.dims[dim])):
            ends |= set(itertools.accumulate(sizes_of(view.dims[dim]), lambda a, b: a * b))
    steps = list(itertools.pairwise([1, *sorted(ends)]))
    return [b // a for a, b in steps] if all(b % a == 0 for a, b in steps) else [max(ends)]


def aligned(views: Sequence[View]) -> list[View]:
    """As PyTorch broadcasts them: with the same factors, and nodes of one shape."""
    rank = max(len(view.dims) for view in views)
    views = [view.padded(rank) for view in views]
    dims: list[Run] = []
    common: list[dict[Factor, Factor]] = [{} for _ in views]
    for dim in range(rank):
        if not any(view.dims[dim] for view in views):
            dims.append(())
            continue
        sizes = _common_sizes(views, dim)
        views = [view.refined(dim, sizes) if view.dims[dim] else view for view in views]
        run = []
        for place, size in enumerate(sizes):
            theirs = [(n, view.dims[dim][place]) for n, view in enumerate(views) if view.dims[dim]]
            tokens = {factor for _, factor in theirs if factor in TOKENS}
            if tokens and any(factor in views[n].own for n, factor in theirs):
                raise MixingError
            run.append(tokens.pop() if tokens else Factor(size))
            for n, factor in theirs:
                common[n][factor] = run[-1]
        dims.append(tuple(run))
    flat = list(itertools.chain(*dims))
    if len(set(flat)) < len(flat):
        raise MixingError

    owns = [
        [names[factor] for factor in view.own] for view, names in zip(views, common, strict=True)
    ]
    order = sorted(owns, key=len, reverse=True)[0].copy()
    for factor in flat:
        if factor not in order and any(factor in own for own in owns):
            earlier = [order.index(each) for each in flat[: flat.index(factor)] if each in order]
            order.insert(max(earlier, default=-1) + 1, factor)
    per_token = any(view.node.per_token for view in views)
    nodes = [
        replace(view, own=tuple(own)).arranged(order, per_token)
        for view, own in zip(views, owns, strict=True)
    ]
    return [View(views[0].trace, node, tuple(order), tuple(dims)) for node in nodes]


def elementwise(op: str, views: Sequence[View]) -> View:
    first, *_ = views = aligned(views)
    return replace(first, node=first.trace.elementwise(op, [view.node for view in views]))


def joined(views: Sequence[View], dim: int) -> View:
    """Each part's own size is hidden while the others are aligned."""
    trace = views[0].trace
    views = [view.real(dim) for view in views]
    others = [
        replace(
            view,
            node=trace.constant(0, sizes_of(own), view.node.per_token),
            own=own,
            dims=(*view.dims[:dim], (), *view.dims[dim + 1 :]),
        )
        for view in views
        for own in [tuple(factor for factor in view.own if factor not in view.dims[dim])]
    ]
    frame = aligned(others)[0]
    earlier = [each for run in frame.dims[:dim] for each in run if each in frame.own]
    place = max((frame.own.index(each) + 1 for each in earlier), default=0)
    shape = (*frame.node.shape[:place], 1, *frame.node.shape[place:])
    parts = []
    for view in views:
        own = aligned([frame, view])[1]
        same = dict(zip(itertools.chain(*frame.dims), _without(own.dims, dim), strict=True))
        order = [same[factor] for factor in frame.own]
        order[place:place] = own.dims[dim]
        parts.append(trace.reshape(own.arranged(order), resized(shape, place, view.shape[dim])))
    node = trace.concat(parts, place)
    factor = Factor(node.shape[place])
    dims = (*frame.dims[:dim], (factor,), *frame.dims[dim + 1 :])
    return View(trace, node, (*frame.own[:place], factor, *frame.own[place:]), dims)


def overwritten(old: View, dim: int, places: Sequence[int], new: View) -> View:
    """With the slices of `new` at those places, which rise."""
    parts, start = [], 0
    for is_new, run in itertools.groupby(range(old.shape[dim]), places.__contains__):
        size = len(list(run))
        source, first = (new, places.index(start)) if is_new else (old, start)
        parts.append(source.sliced(dim, first, size))
        start += size
    return joined(parts, dim)


def _without(dims: Sequence[Run], dim: int) -> list[Factor]:
    return [factor for each, run in enumerate(dims) if each != dim for factor in run]
