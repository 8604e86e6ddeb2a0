"""Single steps of the standard recurrences. They work in a block, in `Recurrent`, and on their own."""

import math
from typing import Any

from .. import ops
from .._core.arguments import whole_number
from .._core.errors import bad_type, bad_value
from .._core.parameter import Parameter
from .._core.tensor import LoDTensor
from .._primitives import dense, rules
from .._primitives.products import affine
from ..ops._gates import blend, lstm_gates
from ..ops._pointwise import activate, checked_activation
from ._builtin import BuiltIn, learns_input_size
from ._init import uniform


class _Cell(BuiltIn):
    weight_x: Parameter
    weight_h: Parameter
    bias: Parameter | None = None

    def __init__(self, hidden_size: int, bias: bool) -> None:
        self.hidden_size, self._has_bias = whole_number(type(self).__name__, "hidden_size", hidden_size), bias

    def _add_parameters(self, shapes: tuple[Any, ...], gates: int, **more: tuple[int, ...]) -> None:
        size, width = self.hidden_size, self._width(shapes[0] if shapes else None)
        usual = {"weight_x": (width, gates * size), "weight_h": (size, gates * size), "bias": (gates * size,)}
        for name, shape in (usual | more).items():
            if self._has_bias or not name.startswith("bias"):
                self.add_parameter(name, shape, uniform(1 / math.sqrt(size)))

    def _project(self, x: LoDTensor) -> LoDTensor:
        self._expect(x)
        return affine(x, self.weight_x, self.bias)

    def _state(self, state: Any, projected: LoDTensor) -> LoDTensor:
        shape = (*projected.shape[:-1], self.hidden_size)
        if state is None:
            return dense.zeros(shape, projected)
        if not isinstance(state, LoDTensor) or state.shape != shape:
            got = rules.show(state.shape) if isinstance(state, LoDTensor) else f"a {type(state).__name__}"
            raise bad_value(f"{type(self).__name__}: for this input a state must be {rules.show(shape)}, not {got}.")
        return state


class RNNCell(_Cell):
    """`h' = activation(x @ weight_x + h @ weight_h + bias)`, for `x [rows, D]` and `h [rows, H]` (None for zeros)."""

    @learns_input_size("hidden_size")
    def __init__(self, hidden_size: int, *, bias: bool = True, activation: str = "tanh") -> None:
        super().__init__(hidden_size, bias)
        self.activation = checked_activation("RNNCell", activation)

    def build(self, *shapes: Any) -> None:
        self._add_parameters(shapes, 1)

    def forward(self, x: LoDTensor, h: LoDTensor | None = None) -> LoDTensor:
        z = self._project(x)
        return activate(self.activation, affine(self._state(h, z), self.weight_h, z))


class LSTMCell(_Cell):
    """The next `(h, c)`, each `[rows, H]`, from `x [rows, D]` and the last (None for zeros).

        i, f, g, o = split(x @ weight_x + h @ weight_h + bias, 4)
        c' = gate(f + p_f * c) * c + gate(i + p_i * c) * candidate(g)
        h' = gate(o + p_o * c') * cell(c')

    With `peepholes`, the parameter `peephole [3H]` is p_i | p_f | p_o; without, those terms are absent.
    """

    peephole: Parameter

    @learns_input_size("hidden_size")
    def __init__(
        self,
        hidden_size: int,
        *,
        bias: bool = True,
        peepholes: bool = False,
        gate_activation: str = "sigmoid",
        candidate_activation: str = "tanh",
        cell_activation: str = "tanh",
    ) -> None:
        super().__init__(hidden_size, bias)
        self.state_size, self._peepholes = (self.hidden_size,) * 2, peepholes
        self.gate_activation = checked_activation("LSTMCell", gate_activation)
        self.candidate_activation = checked_activation("LSTMCell", candidate_activation)
        self.cell_activation = checked_activation("LSTMCell", cell_activation)

    def build(self, *shapes: Any) -> None:
        self._add_parameters(shapes, 4, **({"peephole": (3 * self.hidden_size,)} if self._peepholes else {}))

    def forward(self, x: LoDTensor, state: Any = None) -> tuple[LoDTensor, LoDTensor]:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise bad_type("LSTMCell: the state is a pair, as in cell(x, (h, c)).")
        z = self._project(x)
        h, c = (self._state(part, z) for part in state or (None, None))
        i, f, g, o = ops.split(affine(h, self.weight_h, z), 4)
        peepholes = ops.split(self.peephole, 3) if self._peepholes else None
        activations = self.gate_activation, self.candidate_activation, self.cell_activation
        return lstm_gates(i, f, g, o, c, peepholes, activations)


class GRUCell(_Cell):
    """The next `h [rows, H]`, from `x [rows, D]` and the last (None for zeros).

        x_r, x_z, x_n = split(x @ weight_x + bias, 3)
        h_r, h_z, h_n = split(h @ weight_h, 3)
        r, z = gate(x_r + h_r), gate(x_z + h_z)
        n = candidate(x_n + r * (h_n + bias_n))
        h' = z * h + (1 - z) * n

    With `reset_after=False`, `n = candidate(x_n + (r * h) @ weight_n)`: `weight_h` is then `[H, 2H]`,
    `weight_n` is `[H, H]` and there is no `bias_n`.
    """

    bias_n: Parameter | None = None
    weight_n: Parameter

    @learns_input_size("hidden_size")
    def __init__(
        self,
        hidden_size: int,
        *,
        bias: bool = True,
        reset_after: bool = True,
        gate_activation: str = "sigmoid",
        candidate_activation: str = "tanh",
    ) -> None:
        super().__init__(hidden_size, bias)
        self._reset_after = reset_after
        self.gate_activation = checked_activation("GRUCell", gate_activation)
        self.candidate_activation = checked_activation("GRUCell", candidate_activation)

    def build(self, *shapes: Any) -> None:
        size = self.hidden_size
        if self._reset_after:
            self._add_parameters(shapes, 3, bias_n=(size,))
        else:
            self._add_parameters(shapes, 3, weight_h=(size, 2 * size), weight_n=(size, size))

    def forward(self, x: LoDTensor, h: LoDTensor | None = None) -> LoDTensor:
        projected = self._project(x)
        h = self._state(h, projected)
        x_r, x_z, x_n = ops.split(projected, 3)
        h_r, h_z, *h_n = ops.split(affine(h, self.weight_h), 3 if self._reset_after else 2)
        r, z = activate(self.gate_activation, x_r + h_r), activate(self.gate_activation, x_z + h_z)
        if self._reset_after:
            n = x_n + r * (h_n[0] if self.bias_n is None else h_n[0] + self.bias_n)
        else:
            n = affine(r * h, self.weight_n, x_n)
        return blend(z, h, activate(self.candidate_activation, n))
