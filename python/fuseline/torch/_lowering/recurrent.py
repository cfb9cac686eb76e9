"""LSTM, GRU and RNN, as one op for each layer."""

from fuseline.torch._lowering.site import Lowered, Site, lowers
from fuseline.torch._lowering.term import Term, concat

# PyTorch's gates, in the IR's order.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}


def _reordered(parameter: Term, cell: str) -> Term:
    """With a first axis for the direction."""
    hidden = parameter.shape[0] // len(_GATES[cell])
    gates = [parameter.slice(0, hidden * gate, hidden) for gate in _GATES[cell]]
    return concat(gates, 0).reshape([1, *parameter.shape])


@lowers("fuseline::recurrent")
def _recurrent(
    site: Site,
    cell: str,
    x: Term,
    states: list[Term],
    parameters: list[Term],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> Lowered:
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    if len(parameters) != layers * directions * each:
        raise NotImplementedError("it projects its state")
    if dropout and layers > 1:
        raise NotImplementedError("it draws random numbers in training mode")

    x = x.swap(0, 1) if is_batch_first else x
    finals = []
    for layer in range(layers):
        own = parameters[layer * directions * each :][: directions * each]
        inputs, hidden, *biases = (
            concat([_reordered(parameter, cell) for parameter in own[i::each]], 0)
            for i in range(each)
        )
        zeros = x.like(0).expand(hidden.shape[:2])
        initial = [
            state.slice(0, layer * directions, directions).reshape(
                [directions, x.shape[1], hidden.shape[2]]
            )
            for state in states
        ]
        operands = [x, inputs, hidden, concat(biases or [zeros, zeros], 1), *initial]
        results = x.graph.recurrent(cell, is_bidirectional, [term.value for term in operands])
        x, *final = map(x.sibling, results)
        finals.append(final)
    sequence = x.swap(0, 1) if is_batch_first else x
    return sequence, *(concat(state, 0) for state in zip(*finals, strict=True))
