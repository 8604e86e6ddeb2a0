"""A `Program` as text."""

from collections.abc import Sequence

from seqkit_kernels.formula import Formula
from seqkit_kernels.instructions import Argument, Call, Cast, Constant, Op
from seqkit_kernels.program import (
    RUN,
    Access,
    Apply,
    Check,
    Expression,
    Home,
    Length,
    Load,
    Lookup,
    Position,
    Product,
    Program,
    Stage,
    Statement,
    Zero,
    reads,
    writes,
)

_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_INFIX |= {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_INDICES = "ijklmnabcdefghopqrs" * 4  # NumPy allows 64 axes


def listing(program: Program) -> str:
    """An array's name is its home and its number. A nest's last index has the lanes, and t0, t1, ... count tiles."""
    lines = [f"tiles {' x '.join(map(str, program.tiles))}"] if program.tiles else []
    phases = {"projections": program.projections, **program.phases}
    used = {access.array for stages in phases.values() for stage in stages for access in reads(stage) + writes(stage)}
    for number in sorted(number for number in used if program.arrays[number].home is not Home.REGISTER):
        _, shape, dtype, run = program.arrays[number]
        lines.append(
            f"{_name(program, number)}: {dtype}[{', '.join(['run'] * (run is not None) + [*map(str, shape)])}]"
        )
    for name, stages in phases.items():
        lines += [f"{name}:", *(f"  {line}" for stage in stages for line in _stage(program, stage))] if stages else []
    return "\n".join(lines)


def _name(program: Program, array: int) -> str:
    return f"{program.arrays[array].home.value}{array}"


def _stage(program: Program, stage: Stage) -> list[str]:
    run = [] if stage.run is None else [f"row in {_name(program, stage.run)}"]
    if not isinstance(stage, Product):
        loops = run + [f"{index} < {size}" for index, size in zip(_INDICES, stage.sizes, strict=False)]
        return [f"for {', '.join(loops)}:", *(f"  {_statement(program, each)}" for each in stage.statements)]
    target, left, *addend = (_name(program, access.array) for access in writes(stage) + reads(stage))
    sizes = ", ".join(map(str, [stage.heads] * (stage.heads > 1) + [stage.depth, stage.width]))
    product = f"{target} = {' + '.join([*addend, left])} @ {_name(program, stage.weight)}[{sizes}]"
    return [f"for {run[0]}: {product}" if run else product]


def _statement(program: Program, statement: Statement) -> str:
    value = _expression(program, statement.value)
    value = value[1:-1] if value.startswith("(") else value
    if reduction := statement.reduction:
        value = f"{reduction.kind} over {'row' if reduction.axis == RUN else _INDICES[reduction.axis]} of {value}"
    return f"{_access(program, statement.target)} = {value}"


def _access(program: Program, access: Access, row: str = "") -> str:
    moves = [(f"t{level}", stride) for level, stride in enumerate(access.tile_strides)]
    moves += zip(_INDICES, access.strides, strict=False)
    terms = [index if stride == 1 else f"{stride}{index}" for index, stride in moves if stride]
    terms += [str(access.offset)] * bool(access.offset or not terms)
    return f"{_name(program, access.array)}{'.next' * access.ahead}[{row}{' + '.join(terms)}]"


def _expression(program: Program, value: Expression) -> str:
    match value:
        case Load():
            return _access(program, value.access)
        case Lookup():
            return _access(program, value.access, f"{_expression(program, value.row)}; ")
        case Apply():
            return _formula(value.formula, [_expression(program, each) for each in value.operands])
        case Check():
            return f"check({_expression(program, value.index)} < {value.bound})"
        case Length():
            return f"len({_name(program, value.run)})"
        case Position():
            return "row"
        case Zero():
            return "0"


def _formula(formula: Formula, arguments: Sequence[str]) -> str:
    texts: list[str] = []
    for instruction in formula.instructions:
        match instruction:
            case Argument(position):
                texts.append(arguments[position])
            case Constant(number):
                texts.append(str(number))
            case Cast(operand, dtype):
                texts.append(f"{dtype}({texts[operand]})")
            case Call(op, (left, right)) if op in _INFIX:
                texts.append(f"({texts[left]} {_INFIX[op]} {texts[right]})")
            case Call(op, operands):
                texts.append(f"{op.name.lower()}({', '.join(texts[each] for each in operands)})")
    return texts[formula.results[0]]
