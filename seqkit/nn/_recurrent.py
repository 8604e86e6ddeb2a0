"""Cells run over sequences, in stacks and in both directions."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from .. import ops
from .._core.arguments import number, whole_number
from .._core.errors import bad_type, bad_value
from .._core.mode import mode
from .._core.tensor import LoDTensor
from .._primitives.dense import as_tensor
from .._primitives.sequence import require_lod
from .._recurrent.cell import TracedCell, initial_state
from .._recurrent.plan import explain
from .._recurrent.scan import checked_path
from ._basic import dropout
from ._builtin import learns_input_size
from ._cells import GRUCell, LSTMCell, RNNCell
from ._layer import Layer

_TRAINING, _REVISION = attrgetter("training"), attrgetter("_revision")
_MOST_TRACES = 32


class _Runner:
    """One cell with its traces: one for each signature, until the settings of the cell or its sublayers change."""

    def __init__(self, who: str, cell: Layer) -> None:
        if not isinstance(cell, Layer):
            raise bad_type(f"{who}: make_cell must return an nn.Layer, not {type(cell).__name__}.")
        sizes = getattr(cell, "state_size", getattr(cell, "hidden_size", None))
        if sizes is None:
            raise bad_type(
                f"{who}: {type(cell).__name__} must say how wide its state is. Set self.state_size to a number, "
                "or to a tuple of numbers if the state is a tuple of tensors."
            )
        self.who, self.cell, self.several = who, cell, isinstance(sizes, tuple | list)
        self.widths = [whole_number(who, "state_size", n) for n in (sizes if self.several else [sizes])]
        self.latest: TracedCell | None = None
        self._layers, self._revisions = [cell], [-1]
        self._traces: dict[Any, TracedCell] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self.who, self.cell)

    def _step(self, x: LoDTensor, states: list[LoDTensor]) -> list[LoDTensor]:
        new = self.cell(x, tuple(states) if self.several else states[0])
        parts = list(new) if isinstance(new, tuple | list) else [new]
        if len(parts) != len(states):
            raise bad_value(
                f"{self.who}: {type(self.cell).__name__} must return its next state, which by its state_size is "
                f"{len(states)} tensors, but it returned {len(parts)}."
            )
        return parts

    def _signature(self, x: LoDTensor) -> tuple[Any, ...]:
        return x._shape[1:], x._dtype, x._backend, mode.float, *map(_TRAINING, self._layers)

    def traced(self, x: LoDTensor) -> TracedCell:
        if self._revisions != list(map(_REVISION, self._layers)) or len(self._traces) > _MOST_TRACES:
            self._traces = {}
        traced = self._traces.get(self._signature(x))
        if traced is None:
            traced = TracedCell(self.who, self._step, x, [(n,) for n in self.widths], outputs=1, reusable=True)
            self._layers = list(self.cell._layers().values())
            self._revisions = [layer._revision for layer in self._layers]
            self._traces[self._signature(x)] = traced
        self.latest = traced
        return traced


class Recurrent(Layer):
    """Cells run over the innermost sequences of `x [T, D]`, giving `[T, directions * H]` with the same LoD.

    `make_cell()` returns a new layer such that `cell(x, state)` is the next state: a tensor, or a tuple whose first
    tensor is the output. The cell's `state_size` (else its `hidden_size`) gives their widths. Each cell is traced
    once, and again only when its attributes, its mode or its input's shape or dtype change.
    `dropout` acts between layers. `cells` lists the cells layer by layer, forward before reverse.
    """

    def __init__(
        self,
        make_cell: Callable[[], Layer],
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        path: str = "auto",
    ) -> None:
        who = type(self).__name__
        if isinstance(make_cell, Layer) or not callable(make_cell):
            raise bad_type(f"{who} takes a function that makes a cell, as in {who}(lambda: nn.GRUCell(64)).")
        if bidirectional and reverse:
            raise bad_value(f"{who}: a bidirectional layer runs both ways already; drop reverse=True.")
        self.dropout, self.path = number(who, "dropout", dropout, high=1), path
        self._directions = (False, True) if bidirectional else (bool(reverse),)
        self.cells = [make_cell() for _ in range(whole_number(who, "num_layers", num_layers) * len(self._directions))]
        self._runners = [_Runner(who, cell) for cell in self.cells]

    @property
    def path(self) -> str:
        """The schedule: "auto", "batch", "sequence" or "reference"."""
        return self._path

    @path.setter
    def path(self, path: str) -> None:
        self._path = checked_path(type(self).__name__, path)

    def forward(self, x: LoDTensor, state: Any = None) -> LoDTensor:
        return self._run(x, state)[0]

    def run(self, x: LoDTensor, state: Any = None) -> tuple[LoDTensor, Any]:
        """The output and the final state, from an initial state or zeros.

        A state is `h`, or a tuple such as `(h, c)`, each `[sequences, layers * directions * H]` in the order of
        `cells`, with the outer levels of `x`.
        """
        x = as_tensor(type(self).__name__, x)
        if not self._called:
            self._prepare_for([x])
        y, finals = self._run(x, state)
        if self.output_shapes is None:
            self.output_shapes = [y.shape[1:]]
        parts = [_side_by_side(list(each)) for each in zip(*finals, strict=True)]
        return y, tuple(parts) if self._runners[0].several else parts[0]

    def explain(self) -> str:
        """How each cell last ran: what was hoisted, fused, or left op by op."""
        if any(runner.latest is None for runner in self._runners):
            raise bad_value(f"{type(self).__name__}.explain: call the layer, or its setup(), first.")
        plans = [explain(runner.latest.traced.planned, self._path) for runner in self._runners if runner.latest]
        return "\n".join(f"cells.{i}\n{plan}" for i, plan in enumerate(plans))

    def _run(self, x: LoDTensor, state: Any) -> tuple[LoDTensor, list[list[LoDTensor]]]:
        finals: list[list[LoDTensor]]
        who, finals = type(self).__name__, []
        require_lod(who, x := as_tensor(who, x))
        inits = None if state is None else self._for_each_cell(state, x)
        while len(finals) < len(self._runners):
            x, outputs = dropout(x, self.dropout) if finals and self.training else x, []
            for reverse in self._directions:
                traced = self._runners[len(finals)].traced(x)
                (y,), final = traced.run(x, inits and inits[len(finals)], reverse, self._path)
                outputs.append(y)
                finals.append(final)
            x = _side_by_side(outputs)
        return x, finals

    def _for_each_cell(self, state: Any, x: LoDTensor) -> list[Any]:
        who, first = type(self).__name__, self._runners[0]
        parts = list(state) if isinstance(state, tuple | list) else [state]
        if len(parts) != len(first.widths):
            raise bad_value(f"{who}: a state has {len(first.widths)} tensors, as run() returns it, not {len(parts)}.")
        pieces: list[list[Any]] = []
        for part, widths in zip(parts, zip(*(r.widths for r in self._runners), strict=True), strict=True):
            whole = initial_state(who, part, x, sum(widths))
            pieces.append([whole] * len(widths) if whole is None or len(widths) == 1 else ops.split(whole, widths))
        return list(zip(*pieces, strict=True))


def _side_by_side(xs: list[LoDTensor]) -> LoDTensor:
    return xs[0] if len(xs) == 1 else ops.concat(xs)


class _Standard(Recurrent):
    """A stack of one of the standard cells, to which any further keyword is passed."""

    _cell: type[RNNCell | LSTMCell | GRUCell]

    @learns_input_size("hidden_size")
    def __init__(
        self,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        reverse: bool = False,
        dropout: float = 0.0,
        path: str = "auto",
        **cell_options: Any,
    ) -> None:
        self.hidden_size = whole_number(type(self).__name__, "hidden_size", hidden_size)
        super().__init__(
            lambda: self._cell(hidden_size, **cell_options),
            num_layers=num_layers,
            bidirectional=bidirectional,
            reverse=reverse,
            dropout=dropout,
            path=path,
        )


class RNN(_Standard):
    """A `Recurrent` of `RNNCell`s. `x [T, D]` gives `[T, directions * H]`.

    The state is `h [sequences, layers * directions * H]`. Also takes `bias=True` and `activation="tanh"`.
    """

    _cell = RNNCell


class LSTM(_Standard):
    """A `Recurrent` of `LSTMCell`s. `x [T, D]` gives `[T, directions * H]`.

    The state is `(h, c)`, each `[sequences, layers * directions * H]`.
    Also takes `bias=True`, `peepholes=False`, `gate_activation="sigmoid"`, `candidate_activation="tanh"` and
    `cell_activation="tanh"`.
    """

    _cell = LSTMCell


class GRU(_Standard):
    """A `Recurrent` of `GRUCell`s. `x [T, D]` gives `[T, directions * H]`.

    The state is `h [sequences, layers * directions * H]`.
    Also takes `bias=True`, `reset_after=True`, `gate_activation="sigmoid"` and `candidate_activation="tanh"`.
    """

    _cell = GRUCell
