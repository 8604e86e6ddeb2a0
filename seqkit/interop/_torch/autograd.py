"""A call into seqkit as one node of PyTorch's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual
from torch.nn.utils.rnn import PackedSequence

from ..._core import lod, tape
from ..._core.errors import bad_value
from ..._core.mode import using
from ..._core.nested import replaced
from ..._core.parameter import Statistic
from ..._core.tensor import LoDTensor
from . import ragged
from .loans import Loan, lent
from .ragged import Form, Rows
from .threads import their_threads

THEIRS = (PackedSequence, Rows, torch.Tensor)


def _draw_key() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


class Call:
    """Runs a function on seqkit's tape, whose part of the graph then lasts as long as PyTorch's node."""

    def __init__(self, loans: Sequence[Loan], tensors: Sequence[Any]) -> None:
        """Within `lent(loans, tensors)`."""
        self._weights, self._recording = (loans, tensors), torch.is_grad_enabled()
        pairs = zip((loan.parameter for loan in loans), tensors, strict=True)
        self._inputs = [(Rows(tensor, Form()), p._leaf()) for p, tensor in pairs if type(p) is not Statistic]
        self._outputs: list[tuple[LoDTensor, Form]] = []
        self._borrowed: list[tuple[torch.UntypedStorage, int]] = []  # with the address at which the tape reads each

    def run(self, function: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        """The function's result in PyTorch's tensors. Its arguments have come through `enter`."""
        with using(recording=self._recording, draw_key=_draw_key):
            result = function(*inputs, **options)
        replaced(result, LoDTensor, lambda y: self._outputs.append((y, self._form_for(y))))
        theirs = [rows.tensor for rows, _ in self._inputs]
        if any(unpack_dual(tensor).tangent is not None for tensor in theirs):  # which no_grad does not switch off
            raise RuntimeError("seqkit's modules have no forward-mode derivatives, so they cannot take a dual tensor.")
        tensors = _Node.apply(self, *theirs) if self._recording else self._leave()
        dressed = (form.dress(tensor) for (_, form), tensor in zip(self._outputs, tensors, strict=True))
        return replaced(result, LoDTensor, lambda _: next(dressed))

    def enter(self, value: Any) -> LoDTensor:
        """One of `THEIRS` as an input of the node."""
        rows = ragged.undress(value)
        x = rows.form.enter(rows.tensor)
        if self._recording and rows.tensor.requires_grad:
            x.requires_grad = True
        self._inputs.append((rows, x._leaf()))
        if self._recording and rows.form.places is None:
            self._borrowed.append((storage := rows.tensor.untyped_storage(), storage.data_ptr()))
        return x

    def _form_for(self, y: LoDTensor) -> Form:
        """That of an input with the same sequences; else the kind of the first input with any, or jagged."""
        if y._lod is None:
            return Form()
        forms = [rows.form for rows, _ in self._inputs if rows.form.lod]
        for form in sorted(forms, key=lambda form: form.lod is not y._lod):
            if not lod.difference(form.lod.levels, y._levels()):
                return form
        return ragged.form_for("to_torch, an output", y, forms[0].kind if forms else ragged.JAGGED)

    def _leave(self) -> list[Any]:
        return [form.leave(y) for y, form in self._outputs]

    def _gradients(self, cotangents: Sequence[Any]) -> list[Any]:
        if any(storage.data_ptr() != address for storage, address in self._borrowed):
            raise RuntimeError(
                "the memory of an input or weight has moved since the forward pass, as in share_memory_(). "
                "Move it before the forward pass, or after backward()."
            )
        pairs = zip(self._outputs, cotangents, strict=True)
        seeds = [(y._edge, form.enter(dy)) for (y, form), dy in pairs if y._edge and dy is not None]
        found = tape.gradients(seeds)
        if not found.keys() <= {leaf for _, leaf in self._inputs}:
            raise bad_value(
                "to_torch: the result depends on seqkit parameters that the module does not have, so PyTorch cannot "
                "train them. Give samples that make every parameter, and a function's layers as parameters=."
            )
        # PyTorch keeps a gradient's memory as `.grad`, and then changes it in place.
        own = dict(zip(found, tape.unshared(list(found.values()), [dy for _, dy in seeds]), strict=True))
        return [rows.form.leave(own[leaf]) if leaf in own else None for rows, leaf in self._inputs]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> tuple[Any, ...]:
        ctx.call, outputs = call, call._leave()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(t for t, (y, _) in zip(outputs, call._outputs, strict=True) if not y._edge))
        # Saved only so that PyTorch refuses a backward pass if memory that the tape shares has changed in place.
        ctx.save_for_backward(
            *(t for t, (rows, _) in zip(inputs, call._inputs, strict=True) if rows.form.places is None),
            *(t for t, (_, form) in zip(outputs, call._outputs, strict=True) if form.places is None),
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("seqkit's modules have no second derivatives, so they cannot take create_graph=True.")
        with their_threads(), lent(*ctx.call._weights):
            return None, *ctx.call._gradients(cotangents)
