"""Shares out an ATen graph between Fuseline and PyTorch, in as few turns as its order allows.

Stages with odd numbers are Fuseline's, and those with even numbers PyTorch's. A view belongs to no
stage: each stage that needs it makes it again from its base.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import fx

from fuseline.torch import _layouts as layouts
from fuseline.torch._conversion import Trace


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def writes_into_input(node: fx.Node) -> bool:
    """The graph is functional but for these, which end it."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def has_effects(node: fx.Node) -> bool:
    return bool(node.op == "call_function" and node.is_impure()) or draws(node)


def draws(node: fx.Node) -> bool:
    """Whether it advances the random generator."""
    if node.target is torch.ops.fuseline.recurrent.default:
        return bool(node.args[6])  # The rate of dropout between its layers.
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class Schedule:
    def __init__(self, trace: Trace, takeable: Collection[fx.Node]) -> None:
        """`takeable` are the nodes that Fuseline can run."""
        self._trace = trace
        self._takeable = takeable
        self._stages: dict[fx.Node, int] = {}
        self._place_early()
        self._delay_ours()
        self._members: dict[int, list[fx.Node]] = defaultdict(list)
        for node, stage in self._stages.items():
            self._members[stage].append(node)
        # By the base that Fuseline computes: itself and its views, where another stage reads them.
        self._escapes: dict[fx.Node, dict[fx.Node, None]] = defaultdict(dict)
        for node, stage in self._stages.items():
            for source in self._sources(node):
                base = self.base_of(source)
                if base in takeable and self._stages[base] != stage:
                    self._escapes[base][base if self._is_read_as_base(node, source) else source] = (
                        None
                    )

    def __iter__(self) -> Iterator[tuple[bool, list[fx.Node]]]:
        """For each stage in order: whether it is Fuseline's, and its nodes without the views."""
        return ((stage % 2 == 1, self._members[stage]) for stage in sorted(self._members))

    def is_shared_view(self, node: fx.Node) -> bool:
        return node in self._takeable and is_view(node)

    def base_of(self, node: fx.Node) -> fx.Node:
        while self.is_shared_view(node):
            node = node.args[0]
        return node

    def results_of(self, members: list[fx.Node]) -> list[fx.Node]:
        """What a stage of Fuseline's must store.

        That is a view only if nothing could tell it from a tensor of its own. Otherwise it is the
        base, from which PyTorch makes the views, so that they share memory as in the module.
        """
        results = []
        for base in filter(self._escapes.__contains__, members):
            [first, *others] = self._escapes[base]
            is_alone = not others and isinstance(first.meta["val"], torch.Tensor)
            results.append(first if is_alone and layouts.is_dense(first.meta["val"]) else base)
        return results

    def _is_read_as_base(self, reader: fx.Node, source: fx.Node) -> bool:
        """An op that sees strides may reach past a view."""
        return reader in self._takeable or reads_strides(reader)

    def _sources(self, node: fx.Node) -> Iterator[fx.Node]:
        """Without the sizes that Fuseline computes for itself."""
        for source in node.all_input_nodes:
            is_size = isinstance(source.meta.get("val"), torch.SymInt | torch.SymBool)
            if not (is_size and node in self._takeable):
                yield source

    def _place_early(self) -> None:
        nodes = [node for node in self._trace.graph.nodes if not self.is_shared_view(node)]
        last_effect = 0
        for node in nodes:
            stage = max((self._stages[self.base_of(x)] for x in self._sources(node)), default=0)
            if node in self._takeable:
                self._stages[node] = stage | 1
                continue
            if node.op == "output" or writes_into_input(node):
                stage = max(self._stages.values(), default=0)  # After every read.
            elif has_effects(node):
                stage = last_effect = max(stage + stage % 2, last_effect)
            self._stages[node] = stage + stage % 2

    def _delay_ours(self) -> None:
        """What is computed beside its readers fuses with them, and need not be stored."""
        latest = max((stage for stage in self._stages.values() if stage % 2), default=1)
        needed: dict[fx.Node, int] = {}
        for node in reversed(self._stages):
            if node in self._takeable:
                # A node with several results stays beside the nodes that pick them.
                is_result = node.target is operator.getitem
                if not is_result and isinstance(node.meta["val"], torch.Tensor):
                    self._stages[node] = needed.get(node, latest)
            for base in map(self.base_of, self._sources(node)):
                needed[base] = min(needed.get(base, latest), self._stages[node] - 1 | 1)


def reads_strides(node: fx.Node) -> bool:
    return "as_strided" in str(node.target)
