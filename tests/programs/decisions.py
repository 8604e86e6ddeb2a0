"""What the compiler makes of a program, found without generating any code."""

import math
from itertools import takewhile

from programs.check import as_tensors, execute, random_arrays
from seqkit._compiler.differentiate import differentiate
from seqkit._compiler.lower import Lowered
from seqkit_kernels import get_backend
from seqkit_kernels.program import RUN, Apply, Nest, Product, operands, walk


def decisions(program):
    """Whether each was taken, by name, if all floating-point inputs want their gradient. Empty unless it is fused."""
    backend, tensors = get_backend("cpu"), as_tensors(program, random_arrays(program), "cpu")
    rnn = execute(takewhile(lambda line: not line.startswith("y"), program.block.source()), tensors, "auto")["rnn"]
    if (plan := rnn._finished().planned.plan).obstacles:
        return {}
    gradients = differentiate(plan.loop, [plan.loop.specs[n].dtype.kind == "f" for n in plan.loop.inputs], backend).loop
    forward, backward = Lowered(plan.loop, backend.traits), Lowered(gradients, backend.traits, partial_sums=True)
    stages = forward.program.step + backward.program.replay + backward.program.step
    nests = [stage for stage in stages if isinstance(stage, Nest)]
    statements = [statement for nest in nests for statement in nest.statements]
    formulas = [part for statement in statements for part in walk(statement.value) if isinstance(part, Apply)]
    summed = [each.sizes[each.reduction.axis] for each in statements if each.reduction and each.reduction.axis != RUN]
    written = zip(
        backward.program.arrays[len(gradients.inputs) :],
        [*gradients.outputs, *(total.value for total in gradients.totals)],
        strict=False,
    )
    lanes, longest = backend.traits.lanes, max([0, *(max(x.lengths[0]) for x in program.tensors if x.lengths)])
    return {
        "tiled": len(forward.program.tiles) > 0,
        "tiled twice": max(len(forward.program.tiles), len(backward.program.tiles)) > 1,
        "partial sums": any(array.size > math.prod(gradients.specs[n].shape[1:]) for array, n in written),
        "replayed": bool(backward.program.replay),
        "replayed over several spans": bool(backward.program.replay) and longest > 16,
        "transposed": ", transposed;" in rnn.explain(),
        "inlined": any(isinstance(each, Apply) for formula in formulas for each in operands(formula)),
        "tails": any(nest.sizes[-1] > lanes and nest.sizes[-1] % lanes for nest in nests),
        "several reductions in a nest": any(sum(bool(s.reduction) for s in nest.statements) > 1 for nest in nests),
        "long sums": max(summed, default=0) > 1024,
        "products": any(isinstance(stage, Product) for stage in stages),
        "ragged memories": any(forward.program.arrays[number].run is not None for number in forward.memories),
        "several threads": program.threads > 1,
    }
