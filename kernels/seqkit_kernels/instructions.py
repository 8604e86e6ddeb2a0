"""What a `Formula` is flattened into. Operands are the numbers of earlier instructions."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np


class Op(Enum):
    """Each back end has a rule for each."""

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    ABS = auto()
    FLOORDIV = auto()
    MOD = auto()
    POW = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    MAX = auto()
    MIN = auto()
    FMA = auto()
    SELECT = auto()
    CAST_LIKE = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    TANH = auto()
    SIGMOID = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    NORMAL_CDF = auto()

    def __repr__(self) -> str:
        return self.name


FLOATING = {Op.DIV, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.TANH, Op.SIGMOID, Op.SIN, Op.COS, Op.ERF}
FLOATING |= {Op.NORMAL_CDF}
COMPARISONS = {Op.LT, Op.LE, Op.EQ, Op.NE}
ARITHMETIC = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.FLOORDIV, Op.MOD, Op.POW, Op.SHL, Op.SHR}
BITWISE = {Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR}
COSTLY = FLOATING | {Op.FLOORDIV, Op.MOD, Op.POW, Op.SHL, Op.SHR}


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class Constant:
    number: float


@dataclass(frozen=True)
class Cast:
    operand: int
    dtype: np.dtype


@dataclass(frozen=True)
class Call:
    op: Op
    operands: tuple[int, ...]


Instruction = Argument | Constant | Cast | Call
