"""Split from a program the products that no memory feeds, which a back end may compute for many steps at once."""

from typing import NamedTuple

from .program import ONE_ROW, Buffer, Program


class Projection(NamedTuple):
    """`out = addend + x @ weight` for each step's row. All four are buffers."""

    x: int
    weight: int
    addend: int | None
    out: int


def split_projections(program: Program) -> tuple[list[Projection], Program]:
    """The program that is left reads each projection from a new per-step buffer, listed after its own."""
    projections, buffers, values = list[Projection](), list(program.buffers), list(program.values)
    for number, value in enumerate(values):
        if value.op == "product" and value.rows == ONE_ROW and all(values[arg].op == "read" for arg in value.args):
            x, *addend = (values[arg].detail for arg in value.args)
            if buffers[x].per == "step" and all(buffers[each].per != "sequence" for each in addend):
                projections.append(Projection(x, value.detail, addend[0] if addend else None, len(buffers)))
                values[number] = value._replace(op="read", args=(), detail=len(buffers))
                buffers.append(Buffer("step", value.width, value.dtype))
    return projections, program._replace(buffers=tuple(buffers), values=tuple(values))
