"""Generate a program's stages as functions of a chunk of sequences. LLVM's time grows faster than a function, so each
product has its own, and so has each run of nests."""

import math
from collections.abc import Sequence
from itertools import groupby

from ...formula import FLOAT32
from ...program import SPAN, Access, Nest, Product, Stage, reads, writes
from .. import jobs, matmul
from ..codegen.code import Code
from ..codegen.values import Val
from . import transposing
from .frame import Call, Chunk, Frame
from .layout import SLOTS, Layout
from .nest import NestCode

_STATEMENT_WORK = 8  # what one element of a statement costs, in multiply-adds
_PRODUCT_ROWS = SLOTS // 2  # that reuse a panel of weights while it is in L1


def work(stages: Sequence[Stage], ragged: bool) -> int:
    """In multiply-adds, for each step of a sequence or for each row of its runs."""
    return sum(
        stage.rows * stage.heads * stage.depth * stage.width
        if isinstance(stage, Product)
        else _STATEMENT_WORK * math.prod(stage.sizes) * len(stage.statements)
        for stage in stages
        if (stage.run is not None) == ragged
    )


def run_phase(code: Code, layout: Layout, call: Call, chunk: Chunk, phase: str) -> None:
    """With a team, the threads divide each product's columns and each nest's slots."""
    for kind, group in groupby(layout.program.phases[phase], type):
        stages = list(group)
        if kind is Product:
            for product in stages:
                code.call(_product_function(code, layout, product), *chunk)
            continue
        each = call.words.longest * work(stages, True) + work(stages, False)
        shares = call.words.threads.at_most(chunk.size).at_most(chunk.size * each // matmul.WORK_PER_THREAD).at_least(1)
        task = _nests_function(code, layout, phase, stages)
        jobs.share_out(code, (call.words.run, call.words.pool), task, shares, chunk, chunk.owner)


def _nests_function(caller: Code, layout: Layout, phase: str, nests: Sequence[Stage]) -> Code:
    """A task that takes its share of a chunk's slots. Its arguments are the number of shares and the chunk."""
    module = caller.function.module
    with Code(module, caller.target, module.get_unique_name(phase), 3) as code:
        arguments, share, thread = code.args
        shares, chunk = code.load(arguments), Chunk(*code.words(arguments, len(Chunk._fields), 1))
        frame = Frame(code, layout, chunk, thread)
        first, stop = code.variable(0), code.variable(chunk.size)
        with code.when(shares > 1):  # which spares most steps two divisions
            for variable, value in zip((first, stop), chunk.size.portion(share, shares), strict=True):
                variable.set(value)
        with frame.slots(first.get(), stop.get(), stepping=phase in ("replay", "step")):
            if phase == "replay":
                _replay(frame)
            else:
                _nests(frame, nests)
    return code


def _nests(frame: Frame, nests: Sequence[Stage]) -> None:
    for nest in nests:
        assert isinstance(nest, Nest)
        copies = [each for each in nest.statements if transposing.suits(frame, nest, each)]
        for statement in copies:
            transposing.emit(frame, statement)
        if others := tuple(each for each in nest.statements if each not in copies):
            NestCode(frame, Nest(others)).emit()


def _replay(frame: Frame) -> None:
    """Each sequence enters its spans at steps of its own."""
    code, now, row = frame.code, frame.time, frame.row
    within = now & (SPAN - 1)
    with code.when(frame.chunk.step.equals(0) | within.equals(SPAN - 1)):
        frame.time, frame.direction = now - within, -frame.direction
        _nests(frame, frame.layout.program.restore)
        with code.range(frame.time, now + 1) as frame.time:
            frame.move_to(row + (frame.time - now) * frame.direction)
            _nests(frame, frame.layout.program.replay)


def _multiply(frame: Frame, product: Product, count: Val, tables: dict[Access, Val], head: Val, backwards: Val) -> None:
    """Alternating the direction through the weights starts each pass on those that are still in cache."""
    code, words, dtype = frame.code, frame.call.words, frame.arrays[product.target.array].dtype
    panel = code.target.panel(dtype)
    weight = frame.call.buffer(product.weight) + head * (
        -(-product.width // panel) * panel * product.depth * dtype.itemsize
    )
    function = words.float32_product if dtype == FLOAT32 else words.float64_product
    operands = tables[product.left], tables[product.addend] if product.addend else 0, tables[product.target]
    code.call(function, frame.call.team, count, *operands, weight, product.depth, product.width, backwards)


def _product_function(caller: Code, layout: Layout, product: Stage) -> Code:
    """Collects the addresses of rows, from any number of sequences, and multiplies many at a time."""
    assert isinstance(product, Product)
    module = caller.function.module
    with Code(module, caller.target, module.get_unique_name("product"), len(Chunk._fields)) as code:
        chunk = Chunk(*code.args)
        frame, waiting = Frame(code, layout, chunk, chunk.owner), code.variable(0)
        tables = {access: code.stack(_PRODUCT_ROWS) for access in reads(product) + writes(product)}
        size = frame.arrays[product.target.array].dtype.itemsize

        def flush(head: Val, least: int) -> None:
            with code.when(waiting.get() >= least):
                _multiply(frame, product, waiting.get(), tables, head, chunk.step & 1)
                waiting.set(0)

        with code.range(0, product.heads) as head:
            with frame.slots(0, chunk.size), frame.positions(product.run), code.range(0, product.rows) as row:
                for access, table in tables.items():
                    pitch = size * (product.depth if access == product.left else product.width)
                    code.store(frame.address(access) + (row * product.heads + head) * pitch, table, waiting.get())
                waiting.set(waiting.get() + 1)
                flush(head, _PRODUCT_ROWS)
            flush(head, 1)
    return code


def project(code: Code, layout: Layout, window: Chunk, backwards: Val) -> None:
    """Fill the window. Here the chunk's slots are its rows, of any number of steps."""
    frame = Frame(code, layout, window, window.owner)
    for product in layout.program.projections:
        tables = {access: code.stack(SLOTS) for access in reads(product) + writes(product)}
        with code.range(0, window.size) as frame.slot:
            frame.row = code.load(window.rows, frame.slot)
            for access, table in tables.items():
                code.store(frame.address(access), table, frame.slot)
        _multiply(frame, product, window.size, tables, code.constant(0), backwards)
