"""Update rules, each one formula that runs as a single pass over a parameter and its state."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqkit_kernels import formula as f
from seqkit_kernels.backend import Array, Backend
from seqkit_kernels.formula import Expr, Formula

from .._core.arguments import number
from .._core.devices import backend_for
from .._core.errors import bad_value
from .._core.parameter import Parameter
from ..nn._layer import Group, members_of
from ..nn._listing import Layers, claim, refuse_left_out
from ._schedules import Schedule


@dataclass
class State:
    """What an optimiser remembers of one parameter."""

    parameter: Parameter  # held, so that its id() stays its own
    backend: Backend
    moments: list[Array]
    steps: int = 0


class Optimizer:
    _rule: Formula  # (parameter, gradient, *moments, *settings) -> (parameter, *moments)
    _kind: str  # these three name the rule, its moments and its arguments in checkpoints
    _moments: tuple[str, ...]
    _arguments: tuple[str, ...]
    _watched: Layers | None = None  # unbuilt layers that a copy of `parameters()` may have left out

    def __init__(self, model: Any, lr: float | Schedule) -> None:
        who = type(self).__name__
        self._steps = 0
        self._model, self.lr = members_of(who, model), lr
        self._states: dict[int, State] = {}
        parameters, unbuilt = self._model._all_parameters(who), self._model._unbuilt()
        if self._model is not model and not self._model._search().members and not unbuilt:
            raise bad_value(
                f"{who}: the list of parameters is empty. A layer makes its parameters on its first call, "
                "so pass the layer itself rather than a copy of layer.parameters()."
            )
        left_out = claim(unbuilt, parameters)
        if left_out and isinstance(self._model, Group) and self._model._has_loose_parameters():
            self._watched = left_out

    @property
    def lr(self) -> float:
        """The learning rate of the next step. It may be set to a number, or to a schedule: a function of the
        number of steps that this optimiser has taken."""
        return number(type(self).__name__, "lr", self._lr(self._steps)) if callable(self._lr) else self._lr

    @lr.setter
    def lr(self, lr: float | Schedule) -> None:
        self._lr = lr if callable(lr) else number(type(self).__name__, "lr", lr)

    def __getstate__(self) -> dict[str, Any]:
        """A copy's parameters have other ids."""
        states = [(s.parameter, list(map(s.backend.to_host, s.moments)), s.steps) for s in self._states.values()]
        return vars(self) | {"_states": states, "_watched": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """The first step moves the moments from the host to their parameters' device."""
        host = backend_for("cpu")
        states = {id(p): State(p, host, moments, steps) for p, moments, steps in attributes["_states"]}
        vars(self).update(attributes, _states=states)

    def _settings(self, lr: float, steps: int) -> tuple[float, ...]:
        raise NotImplementedError

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        who, lr, settings = type(self).__name__, self.lr, dict[tuple[Any, ...], list[Array]]()
        parameters = self._model._all_parameters(who)
        if self._watched:
            refuse_left_out(who, self._watched, parameters)
        self._steps += 1
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                kernels, dtype = parameter._backend, parameter.dtype
                state = self._states.get(id(parameter))
                if state is None:
                    zeros = [kernels.from_host(np.zeros((), dtype))] * len(self._moments)
                    state = self._states[id(parameter)] = State(parameter, kernels, zeros)
                elif (state.backend, state.moments[0].dtype) != (kernels, dtype):  # the model has been moved
                    moments = [kernels.from_host(state.backend.to_host(m).astype(dtype)) for m in state.moments]
                    state.backend, state.moments = kernels, moments
                state.steps += 1
                if (key := (kernels, dtype, state.steps)) not in settings:
                    settings[key] = [
                        kernels.from_host(np.array(value, dtype)) for value in self._settings(lr, state.steps)
                    ]
                operands = [parameter._data, gradient._data, *state.moments, *settings[key]]
                values, *state.moments = kernels.map(self._rule, operands, parameter.shape)
                parameter._replace(values)

    def zero_grad(self) -> None:
        """Forget every parameter's gradient."""
        self._model.zero_grad()


def _if_finite(p: Expr, then: Expr, otherwise: Expr | float) -> Expr:
    """An infinite entry, such as a move that a CRF forbids, is a constant. Even a decay of 0 would make it NaN."""
    return f.select(abs(p) < math.inf, then, otherwise)


def _sgd(p: Expr, g: Expr, velocity: Expr, lr: Expr, momentum: Expr, decay: Expr) -> tuple[Expr, Expr]:
    velocity = momentum * velocity + _if_finite(p, g + decay * p, 0.0)
    return _if_finite(p, p - lr * velocity, p), velocity


class SGD(Optimizer):
    """`v = momentum * v + (g + weight_decay * p)`, then `p -= lr * v`."""

    _rule = Formula(_sgd)
    _kind, _moments, _arguments = "SGD", ("velocity",), ("momentum", "weight_decay")

    def __init__(
        self, model: Any, lr: float | Schedule = 1e-2, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(model, lr)
        self.momentum = number("SGD", "momentum", momentum, high=1)
        self.weight_decay = number("SGD", "weight_decay", weight_decay)

    def _settings(self, lr: float, steps: int) -> tuple[float, ...]:
        return lr, self.momentum, self.weight_decay


def _adam(
    p: Expr, g: Expr, m: Expr, v: Expr, a: Expr, b: Expr, size: Expr, unbias: Expr, eps: Expr, l2: Expr, keep: Expr
) -> tuple[Expr, Expr, Expr]:
    g = _if_finite(p, g + l2 * p, 0.0)
    m, v = m + a * (g - m), (1 - b) * v + b * g * g
    return _if_finite(p, keep * p - size * m / (f.sqrt(v) * unbias + eps), p), m, v


class Adam(Optimizer):
    """Adam with bias correction. `weight_decay * p` is added to the gradient."""

    _rule = Formula(_adam)
    _kind, _moments, _arguments = "Adam", ("m", "v"), ("betas", "eps", "weight_decay")

    def __init__(
        self,
        model: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(model, lr)
        who = type(self).__name__
        if len(betas) != 2 or any(number(who, "a beta", beta) >= 1 for beta in betas):
            raise bad_value(f"{who}: betas must be two numbers from 0 to below 1, not {betas}.")
        self.betas, self.eps = (float(betas[0]), float(betas[1])), number(who, "eps", eps)
        self.weight_decay = number(who, "weight_decay", weight_decay)

    def _decay(self, lr: float) -> tuple[float, float]:
        """How much of a parameter joins its gradient, and how much of it is kept."""
        return self.weight_decay, 1.0

    def _settings(self, lr: float, steps: int) -> tuple[float, ...]:
        first, second = self.betas
        return (
            1 - first,
            1 - second,
            lr / (1 - first**steps),
            (1 - second**steps) ** -0.5,
            self.eps,
            *self._decay(lr),
        )


class AdamW(Adam):
    """Adam that shrinks each parameter by `lr * weight_decay` of itself, apart from its gradient."""

    _kind = "AdamW"

    def __init__(
        self,
        model: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(model, lr, betas, eps, weight_decay)

    def _decay(self, lr: float) -> tuple[float, float]:
        return 0.0, 1 - lr * self.weight_decay
