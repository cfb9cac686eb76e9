"""The table of lowerings, and what each is told of the node that it lowers."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import fx

from fuseline._native import Dim, Graph
from fuseline.torch._lowering.sizes import Sizes
from fuseline.torch._lowering.term import Term, element_of, number

# An argument that may be a tensor or a number.
Scalar: TypeAlias = Term | float | torch.SymInt
# One term for each result of a node. None stands for one that Fuseline cannot compute.
Lowered: TypeAlias = Term | Sequence[Term | None]
Lowering = TypeVar("Lowering", bound=Callable[..., Lowered])

LOWERINGS: dict[str, Callable[..., Lowered]] = {}


def lowers(*overloads: str) -> Callable[[Lowering], Lowering]:
    """Registers a function for overloads such as "add.Tensor" or "prims::iota".

    It takes a Site and then all arguments of the schema, by position. Its results are cast and
    reshaped to the node's types. It raises NotImplementedError, with a reason, to leave the node
    to PyTorch.
    """

    def register(function: Lowering) -> Lowering:
        for overload in overloads:
            LOWERINGS[overload if "::" in overload else f"aten::{overload}"] = function
        return function

    return register


class Site:
    """A node of an ATen graph. `fakes` and `result` are its arguments and result as traced."""

    def __init__(self, graph: Graph, sizes: Sizes, node: fx.Node) -> None:
        self.graph = graph
        self.sizes = sizes
        self.name: str = node.target.overloadpacket.__name__
        self.arguments = _schema_arguments(node)
        self.fakes = fx.map_arg(self.arguments, lambda argument: argument.meta["val"])
        self.result = node.meta["val"]
        self._first = self.result if isinstance(self.result, torch.Tensor) else self.result[0]
        self.dtype: torch.dtype = self._first.dtype

    @functools.cached_property
    def shape(self) -> list[Dim]:
        """Of the first result, as `dtype` is."""
        return self.sizes.shape_of(self._first)

    def term(self, x: Scalar, dtype: torch.dtype | None = None) -> Term:
        """A tensor or a number, in the result's element type by default."""
        dtype = dtype or self.dtype
        if isinstance(x, torch.SymInt):
            x = Term(self.graph, self.graph.size(self.sizes(x)))
        return x.to(dtype) if isinstance(x, Term) else number(self.graph, x, dtype)

    def fixed(self, value: Any) -> Any:
        """An argument that the IR needs as a number. Other values are then traced anew."""
        if isinstance(value, Term):
            raise NotImplementedError("an option of it changes from call to call")
        if isinstance(value, list | tuple):
            return [self.fixed(item) for item in value]
        return int(value) if isinstance(value, torch.SymInt) else value


def _schema_arguments(node: fx.Node) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(part.name, part.default_value) for part in rest)]


def lower(
    graph: Graph, sizes: Sizes, node: fx.Node, lowered: Callable[[fx.Node], Lowered]
) -> Lowered:
    """Adds `node` to `graph`. `lowered` gives the terms of the tensors and reals that it reads."""
    if node.target is operator.getitem:
        results = lowered(node.args[0])
        assert not isinstance(results, Term)
        term: Term = results[node.args[1]]
        return term
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.name() not in LOWERINGS:
        raise NotImplementedError("Fuseline has no such op")

    def argument(source: fx.Node) -> object:
        fake = source.meta["val"]
        if isinstance(fake, torch.SymFloat) and fake.node.expr.is_number:
            return float(fake.node.expr)
        if isinstance(fake, torch.SymInt | torch.SymBool) and not fake.node.expr.free_symbols:
            return fake.node.pytype(fake.node.expr)
        if isinstance(fake, torch.SymBool):
            return bool(fake)
        return lowered(source) if isinstance(fake, torch.Tensor | torch.SymFloat) else fake

    def conformed(term: Term, fake: torch.Tensor) -> Term:
        element_of(fake.dtype)
        return term.to(fake.dtype).reshape(sizes.shape_of(fake))

    site = Site(graph, sizes, node)
    results = LOWERINGS[node.target.name()](site, *fx.map_arg(site.arguments, argument))
    if isinstance(results, Term):
        return conformed(results, site.result)
    used = {user.args[1] for user in node.users if user.users}
    if any(results[i] is None for i in used):
        raise NotImplementedError("Fuseline does not give one of its results")
    return [
        conformed(term, fake) if term and i in used else None
        for i, (term, fake) in enumerate(zip(results, site.result, strict=True))
    ]
