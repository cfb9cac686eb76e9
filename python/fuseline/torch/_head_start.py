"""Lets the GPU start on a call while the host still checks the guards and fetches the weights.

Those take about as long as a small call's kernels. So the first program of the last trace starts at
once, on the tensors that now lie where its last ones lay. It writes only its own new results, and
refuses tensors that are not laid out as those were. The results are used only if the call then
comes to the same program with the same arguments. A capture gets no head start, since its graph
would repeat any dropped work.
"""

import functools
import itertools
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx

from fuseline.torch._program import Program

Variables = dict[str, Any]  # The module, its args and its kwargs.
Path = tuple[Any, ...]  # A dict, or None for the variables, and the keys from there to a tensor.
# A native program, and its tensors, sizes and results.
Started = tuple[object, tuple[Tensor, ...], tuple[int, ...], tuple[Tensor, ...]]

_MOST_SEARCHED = 4096  # Items of a call's arguments, or of one module's attributes.

_run_first_program: ContextVar[Callable[..., tuple[Tensor, ...]]] = ContextVar("run_first_program")


class HeadStart:
    """For the calls of one module. Each begins with `give`, and goes on to `run` or `forfeit`."""

    def __init__(self) -> None:
        self.give: Callable[[Variables], Started | None] = _give_none
        self._program: Program | None = None
        self._paths: WeakKeyDictionary[Program, tuple[Path, ...]] = WeakKeyDictionary()
        self._was_in_vain = False  # That doubles a call's work, so it is the last.

    def run(self, trace: Callable[..., Any], variables: Variables, started: Started | None) -> Any:
        """`trace` covers the call, and has its graph from `with_head_start`."""
        token = _run_first_program.set(functools.partial(self._run_program, variables, started))
        try:
            return trace(*variables.values())
        finally:
            _run_first_program.reset(token)

    def forfeit(self, started: Started | None) -> None:
        if self._program is not None:
            self._paths.clear()  # They may hold the weights of a layer that has been replaced.
        self.give, self._program = _give_none, None
        self._was_in_vain |= started is not None

    def _run_program(
        self,
        variables: Variables,
        started: Started | None,
        program: Program,
        constants: dict[str, Any],
        arguments: tuple[Any, ...],
    ) -> tuple[Tensor, ...]:
        if started is not None:
            native, tensors, sizes, results = started
            if (
                native is program.native
                and arguments[len(tensors) :] == sizes
                and all(map(operator.is_, tensors, arguments))
            ):
                return results
            self.forfeit(started)
        results = program.run(*arguments)
        if program is not self._program and not self._was_in_vain:
            if program not in self._paths:
                self._paths[program] = _paths_to(arguments, variables, constants)
            paths, self._program = self._paths[program], program
            give = functools.partial(program.native.run_if_alike, paths)
            self.give = give if paths else _give_none
        return results


def with_head_start(module: fx.GraphModule) -> Callable[..., Any] | None:
    """An assembly's function for `HeadStart.run`, if its first work is a program on the GPU."""
    first = next(node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr"))
    name = first.args[0].target if first.op == "call_method" else ""
    program = getattr(module, name, None)
    if not isinstance(program, Program) or program.device.type != "cuda":
        return None
    reads = module.graph.find_nodes(op="get_attr")
    attributes = {node.target: getattr(module, node.target) for node in reads}

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        return _run_first_program.get()(program, attributes, arguments)

    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    twin = fx.GraphModule(attributes | {name: types.SimpleNamespace(run=run)}, graph)
    forward: Callable[..., Any] = twin.forward
    return forward


def _give_none(_: Variables) -> None:
    return None


def _paths_to(
    arguments: tuple[Any, ...], variables: Variables, constants: dict[str, Any]
) -> tuple[Path, ...]:
    """One for each tensor, or none at all if one lies elsewhere, as in a global variable."""
    found = dict(_tensors_in(constants, (constants,)))
    for part in variables["module"].modules():
        for table in (vars(part), part._buffers, part._parameters):  # The shortest paths last.
            found.update(_tensors_in(table, (table,)))
    found.update(_tensors_in(variables, (None,)))
    wanted = [id(x) for x in arguments if isinstance(x, Tensor)]
    return tuple(found[x] for x in wanted) if found.keys() >= {*wanted} else ()


def _tensors_in(root: object, path: Path) -> Iterator[tuple[int, Path]]:
    """The id and the path of each, through dicts, lists and tuples."""
    pending, room = deque([(root, path)]), _MOST_SEARCHED
    while pending:
        value, path = pending.popleft()
        if isinstance(value, Tensor):
            yield id(value), path
        elif isinstance(value, dict | list | tuple):
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            for key, item in itertools.islice(items, room):
                pending.append((item, (*path, key)))
                room -= 1
