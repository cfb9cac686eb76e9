"""Where a node of a traced graph came from: the user's module, and the user's line."""

import re
from collections.abc import Mapping

from torch import fx

from fuseline.torch._notices import users_line
from fuseline.torch._parts import join_names


def module_of(node: fx.Node, roots: Mapping[str, str]) -> str:
    """A name as `named_modules` gives it. `roots` has those of the traced frame's variables."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return roots.get("self", "")
    # A path such as L['self']._modules['blocks']._modules['0'] or L['self'].blocks[0].
    path, _ = [*stack.values()][-1]
    variable, *names = (word for word in re.findall(r"\w+", path)[1:] if word != "_modules")
    return join_names(roots.get(variable, ""), *names)


def line_of(node: fx.Node) -> str:
    stack = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    return users_line(stack)


def op_of(node: fx.Node) -> str:
    name: str = getattr(node.target, "overloadpacket", node.target).__name__
    return name
