"""From nodes of an ATen graph to a graph of Fuseline's."""

import functools
from collections.abc import Iterable

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils import _pytree as pytree

from fuseline import _native
from fuseline.torch import _layouts as layouts
from fuseline.torch._columns import Columns
from fuseline.torch._lowering import Lowered, lower
from fuseline.torch._lowering.equalities import Equalities
from fuseline.torch._lowering.sizes import Sizes
from fuseline.torch._lowering.term import Term, element_of

# What a lowering or the IR raises for a node that they cannot take.
REFUSALS = (RuntimeError, TypeError, ValueError)


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def is_host_scalar(node: fx.Node, device: torch.device) -> bool:
    """Whether it is a real, or a CPU tensor of no axes, which PyTorch mixes with any device's."""
    fake = node.meta.get("val")
    if isinstance(fake, Tensor):
        return fake.ndim == 0 and fake.is_cpu and device.type != "cpu"
    return isinstance(fake, torch.SymFloat) and not fake.node.expr.is_number


class Trace:
    """A functional ATen graph, and what is known of its inputs."""

    def __init__(self, module: fx.GraphModule, weights: Iterable[int]) -> None:
        """`weights` are the positions of the parameters and buffers among the inputs."""
        self.module = module
        self.graph: fx.Graph = module.graph
        inputs = self.graph.find_nodes(op="placeholder")
        self.weights = {inputs[position] for position in weights}
        devices = [x.device for node in self.graph.nodes for x in tensors_of(node)]
        self.device = next((x for x in devices if x.type == "cuda"), torch.device("cpu"))
        self.symbols = self._find_symbols(inputs)

    @functools.cached_property
    def equalities(self) -> Equalities:
        """As they are when the first node is converted."""
        return self.find_equalities()

    def find_equalities(self) -> Equalities:
        sizes = [node.meta["val"].node for node in self.symbols.values()]
        lengths = {x.expr for x in sizes if x.shape_env.bound_sympy(x.expr).lower >= 0}
        return Equalities(sizes[0].shape_env if sizes else None, lengths)

    def _find_symbols(self, inputs: list[fx.Node]) -> dict[sympy.Symbol, fx.Node]:
        """The node that gives the value of each symbol in the inputs' sizes."""
        symbols = {
            fake.node.expr: node
            for node in inputs
            if isinstance(fake := node.meta.get("val"), torch.SymInt) and fake.node.expr.is_Symbol
        }
        for node in inputs:
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                symbol = size.node.expr if isinstance(size, torch.SymInt) else None
                if symbol is not None and symbol.is_Symbol and symbol not in symbols:
                    with self.graph.inserting_after(inputs[-1]):
                        read = self.graph.call_function(torch.ops.aten.sym_size.int, (node, axis))
                    read.meta["val"], symbols[symbol] = size, read
        return symbols


class Conversion:
    """Whatever an added node reads, and has not been added itself, becomes an input."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.graph = _native.Graph()
        self.sizes = Sizes(trace.symbols, trace.equalities)
        # With the order of their axes in memory.
        self.inputs: dict[fx.Node, list[int]] = {}
        self.outputs: dict[fx.Node, list[int]] = {}
        self.columns: dict[fx.Node, Columns] = {}  # The inputs that are given as a wider tensor.
        self._lowered: dict[fx.Node, Lowered] = {}

    def add(self, node: fx.Node, module: str = "") -> None:
        """Raises one of REFUSALS, with the reason, if Fuseline cannot take the node."""
        for fake in tensors_of(node):
            self._require_plain(fake)
        self.graph.node_name = module
        self._lowered[node] = lower(self.graph, self.sizes, node, self._read)

    def add_output(self, node: fx.Node) -> None:
        term = self._lowered[node]
        assert isinstance(term, Term)
        self.outputs[node] = layouts.axis_order(node.meta["val"])
        self.graph.add_output(term.permute(self.outputs[node]).value)

    def _read(self, node: fx.Node) -> Lowered:
        if node not in self._lowered:
            is_constant = node.op == "get_attr"
            self._lowered[node] = self._constant(node) if is_constant else self._input(node)
        return self._lowered[node]

    def _constant(self, node: fx.Node) -> Term:
        tensor = getattr(self.trace.module, node.target)
        if isinstance(tensor, FakeTensor):
            raise NotImplementedError("it reads a constant whose values are not known")
        element_of(tensor.dtype)
        with unset_fake_temporarily():
            data = torch.utils.dlpack.to_dlpack(tensor.detach().cpu().contiguous())
        return Term(self.graph, self.graph.constant(_native.borrow(data)))

    def _input(self, node: fx.Node) -> Term:
        fake = node.meta["val"]
        if is_host_scalar(node, self.trace.device):
            element = element_of(getattr(fake, "dtype", torch.float64))
            self.inputs[node] = []
            return Term(self.graph, self.graph.add_input(node.name, element, [], False))
        self._require_plain(fake)
        shape = self.sizes.shape_of(fake)
        order = self.inputs[node] = layouts.axis_order(fake)
        is_weight = node in self.trace.weights and all(size.constant is not None for size in shape)
        is_guarded = node.op == "placeholder"  # Only then are its strides as they were traced.
        if (
            is_guarded
            and not is_weight
            and shape
            and (columns := Columns.of(fake, shape[-1].constant))
        ):
            return self._columns(node, shape, columns)
        broadcast = layouts.broadcast_axes(fake)
        stored = [_native.Dim(1) if i in broadcast and shape[i] != 0 else shape[i] for i in order]
        value = self.graph.add_input(node.name, element_of(fake.dtype), stored, is_weight)
        return Term(self.graph, value).permute(layouts.inverse(order)).expand(shape)

    def _columns(self, node: fx.Node, shape: list[_native.Dim], columns: Columns) -> Term:
        self.columns[node] = columns
        start, others = (
            self.sizes.measure(node, part) * columns.unit
            for part in (columns.start, columns.others)
        )
        wider = [*shape[:-1], others + columns.count]
        value = self.graph.add_input(node.name, element_of(node.meta["val"].dtype), wider, False)
        return Term(self.graph, value).slice(len(shape) - 1, start, columns.count)

    def _require_plain(self, fake: Tensor) -> None:
        if fake.device != self.trace.device:
            raise NotImplementedError(f"it has a tensor on {fake.device}")
        if fake.layout != torch.strided or fake.is_nested or fake.is_neg() or fake.is_conj():
            raise NotImplementedError("it has a sparse, nested or lazily negated tensor")
