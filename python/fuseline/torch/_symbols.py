"""Where the symbols of a trace come from."""

import sympy
from torch._dynamo.source import TensorPropertySource
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def follows_from_a_size(symbol: sympy.Symbol, environment: ShapeEnv) -> bool:
    """Otherwise it is an integer that Python code holds."""
    sources = environment.var_to_sources.get(symbol, ())
    return any(isinstance(source, TensorPropertySource) for source in sources)
