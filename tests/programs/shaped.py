"""Draw blocks with states of several axes, of the sizes at which the compiler tiles, replays, transposes and inlines.

Each axis has a letter, as in einsum. Moves mostly leave the `kept` letters unmixed, which is what lets a loop be tiled;
now and then one does not, and then the compiler has to notice.
"""

import math

from hypothesis import strategies as st

from programs.program import Block
from programs.strategy import BINARY, POOLS, UNARY, Writer

SMALL = [(2, 3), (3, 3), (2, 3, 4), (3, 5, 5), (2, 2, 3, 3), (5, 17), (8, 8), (2, 8, 8), (9, 1, 7), (4, 32)]
HEADED = [(2, 16), (3, 17), (2, 33), (2, 3, 16), (5, 2, 19), (2, 2, 3, 17), (16, 17)]  # large enough for products
REPLAYED = [(16, 16), (17, 17), (33, 9), (3, 9, 11), (2, 12, 12), (4, 8, 8), (2, 3, 7, 7), (2, 4, 4, 8), (3, 101)]
TILED = [(64, 8), (96, 9), (70, 9), (2, 16, 16), (3, 17, 17), (2, 9, 33), (4, 16, 32), (2, 2, 16, 16), (128, 16)]
TILED += [(3, 4, 5, 13), (64, 3, 3), (2, 2, 130)]
TILED_TWICE = [(2, 66, 64), (2, 17, 256), (2, 2, 65, 64)]
LONG_SUMS = [(3, 1030), (2, 2, 1025), (35, 33)]
MOVES = ["scaled", "outer", "corrected"] * 3 + ["pointwise", "normalised", "moved", "regrouped"] * 2
MOVES += ["mapped", "mapped", "combined", "combined", "softened", "turned", "with_own_gradient", "masked", "masked"]
MOVES += ["latched", "widened"]
_MOST_ELEMENTS = 20_000  # of a product's terms
_MOST_WORK = 120_000  # elements of state, over all steps of all sequences but the first


class ShapedWriter(Writer):
    def __init__(self, draw):
        super().__init__(draw, most_lines=3)
        self.dtype = self.pick(["float64", "float64", "float32"])
        sizes = self.pick(self.pick([SMALL, HEADED, REPLAYED] * 3 + [TILED] * 9 + [TILED_TWICE, LONG_SUMS] * 2))
        self.sizes, self.letters = dict(zip("ghij", self.shuffled(sizes), strict=False)), {}
        self.axes, state = "".join(self.sizes), math.prod(sizes)
        cuttable = [a for a, n in self.sizes.items() if state // n >= 256 or (n >= 64 and n % 2 == 0)]
        self.kept = "" if self.chance(10) else "".join(self.shuffled(cuttable)[: len(sizes) - 1])
        self.lengths = [self.pick([2, 3, 4, 2, 3, 1, 15, 16, 17, 17, 31, 32, 33, 34])]
        for _ in range(self.pick([1, 2, 0, 1, 4])):
            length = self.pick([1, 0, 2, 3, 5, self.pick([16, 17, self.lengths[0]])])
            self.lengths.append(length if (sum(self.lengths[1:]) + length) * state <= _MOST_WORK else 1)
        many = state <= 600 and self.chance(5)  # more than advance together
        self.lengths = self.some_lengths(101, 2) if many else self.shuffled(self.lengths)
        self.runs = {"d": self.some_lengths(len(self.lengths), 3), "a": self.some_lengths(sum(self.lengths), 3)}
        self.block, self.generating = Block("rnn"), self.chance(10)
        self.tidy = bool(self.kept) and self.chance(65)  # then nothing is meant to prevent tiles
        moves = [move for move in MOVES if not (self.tidy and move in ("regrouped", "turned", "mapped"))]
        self.moves = moves + ["weighted"] * 20 * (sizes in HEADED)
        self.attending = state < 1200 and self.chance(20)
        self.run, self.latches = "d" if self.generating else self.pick("dda"), {}

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.pick(range(len(left)))) for _ in range(len(left))]

    def shape(self, letters):
        return tuple(self.sizes[a] for a in letters)

    def named(self, x, letters):
        assert x.shape == self.shape(letters), (x, letters)
        self.letters[x] = "".join(letters)
        return x

    def like(self, x, template, *args):
        """A line whose result has the axes of `x`."""
        return self.named(self.let(template, *args, run=x.run), self.letters[x])

    def subset(self, letters, whole=10):
        """Some of them, rarely all, and mostly in order."""
        if len(letters) > 1 and not self.chance(whole):
            chosen = self.shuffled(letters)[: self.pick(range(1, len(letters)))]
            letters = [a for a in letters if a in chosen]
        return "".join(self.shuffled(letters) if self.chance(20) else letters)

    def mixable(self, x):
        return (
            (self.tidy or not self.chance(10)) and "".join(a for a in self.letters[x] if a not in self.kept)
        ) or self.letters[x]

    def place(self, x, letter):
        return self.letters[x].index(letter) + 1

    def places(self, x, letters):
        return tuple(self.place(x, a) for a in letters) if len(letters) > 1 else self.place(x, letters)

    # Operands

    def given(self, shape, run="", static=False, kind="f"):
        """A new step input or static input."""
        static = run == "d" if run else static or self.generating
        levels = ([] if static else [self.lengths]) + ([self.runs[run]] if run else [])
        source = self.tensor((sum(levels[-1]) if levels else len(self.lengths), *shape), kind, levels, shared=False)
        x = self.declare("c" if static else "s", kind, shape, run)
        (self.block.statics if static else self.block.steps)[x] = source
        return x

    def operand(self, letters, run=""):
        """A value with rows: one that is there already, or an input that arrives whole, flat, or in a wider one."""
        known = [x for x, axes in self.letters.items() if sorted(axes) == sorted(letters) and x.run == run]
        if known and self.chance(45):
            return self.pick(known[-9:])
        shape, way = (
            self.shape(letters),
            self.pick(["whole"] * 5 + ["flat", "flat", "part", "static", "ids"] + ["projected"] * 2 * (not self.tidy)),
        )
        size = math.prod(shape)
        if way in ("whole", "static"):
            x = self.given(shape, run, static=way == "static")
        elif way == "flat":
            x = self.given((size,), run)
        elif way == "ids":
            ids = self.given((1,), run, kind="i")
            if self.block.memories and self.chance(50):  # so that the lookup stays in the loop
                first = self.let("{}[:, :1]", self.flat(self.on_run(next(iter(self.block.memories)), run)))
                ids = self.let("{} + {}", ids, self.let("{} > 0.1", first))
            x = self.let("ops.embedding({} % 5, {})", ids, self.tensor((5, size)))
        elif way == "part":
            wider, chosen = self.pick([(size + 3, "3:"), (2 * size, "1::2"), (size + 1, ":0:-1")])
            x = self.let("{}[:, {}]", self.given((wider,), run), chosen)
        else:
            x = self.let("{} @ {}", self.given((3,), run), self.tensor((3, size)))
        return self.named(self.reshaped(x, shape), letters)

    def aligned(self, x, letters):
        """`x` with its axes in this order, and one of size 1 for each letter that it lacks."""
        own = self.letters[x]
        if (order := [own.index(a) + 1 for a in letters if a in own]) != sorted(order):
            moved = [axis for axis, source in enumerate(order, 1) if axis != source]
            if len(moved) == 2 and self.chance(50):
                x = self.let("{}.mT" if moved[0] == len(order) - 1 else "ops.swapaxes({}, {}, {})", x, *moved)
            else:
                x = self.let("ops.transpose({}, {})", x, [0, *order])
        if len(own) < len(letters):
            x = self.let("{}[:, {}]", x, ", ".join(":" if a in own else "None" for a in letters))
        return x

    def against(self, x, letters=None):
        """Something that broadcasts against `x`: the name of a parameter, or a value."""
        axes = self.letters[x]
        letters = letters or self.subset(axes)
        if self.chance(25):
            return self.tensor([self.sizes[a] if a in letters else 1 for a in axes])
        if x.run and self.chance(50):
            return self.on_run(self.aligned(self.operand(letters), axes), x.run)
        return self.aligned(self.operand(letters, x.run), axes)

    # Contractions

    def contracted(self, x, summed, new="", shared=False):
        """`x` times a parameter or a value, summed over some letters. That may bring a `new` one."""
        axes = self.letters[x]
        others = [a for a in axes if a not in summed]
        both = "".join(a for a in others if self.chance(60 if a in self.kept or shared else 15))
        both = both[1:] if len(both) == len(others) and not shared and not self.chance(10) else both
        theirs, out = both + summed + new, "".join(others) + new
        theirs = "".join(self.shuffled(theirs)) if self.chance(30) else theirs
        shared, spelling = shared or self.chance(40 if new else 20), self.pick(["einsum", "einsum", "sum", "@"])
        if spelling == "@" and len(summed) == 1:
            y = self.by_matmul(x, both, summed, new, shared)
        elif spelling == "sum":
            y = self.by_sum(x, theirs, summed, new, shared)
        else:
            out = "".join(self.shuffled(out)) if self.chance(20) else out
            other = self.tensor(self.shape(theirs)) if shared else self.operand(theirs, x.run)
            sides = [(f"b{axes}", x), (theirs if shared else f"b{self.letters[other]}", other)][:: self.pick([1, -1])]
            if self.chance(15):
                third = self.operand(self.subset(axes, whole=0), x.run)
                sides.append((f"b{self.letters[third]}", third))
            subscripts = f"{','.join(each for each, _ in sides)}->b{out}"
            call = f"ops.einsum('{subscripts}', {', '.join(['{}'] * len(sides))})"
            y = self.named(self.let(call, *(each for _, each in sides), run=x.run), out)
        terms = math.prod(self.shape(summed))
        return self.like(y, "{} * {}", y, round(terms**-0.5, 3)) if terms > 4 or self.chance(50) else y

    def by_sum(self, x, theirs, summed, new, shared):
        order = list(self.letters[x])
        if new:
            order.insert(self.pick(range(len(order), -1, -1)), new)
        if shared:
            other = self.tensor([self.sizes[a] if a in theirs else 1 for a in order])
        else:
            other = self.aligned(self.operand(theirs, x.run), order)
        places = tuple(order.index(a) + 1 for a in summed)
        y = self.let("ops.sum({} * {}, {})", self.aligned(x, order), other, places)
        return self.named(y, [a for a in order if a not in summed])

    def by_matmul(self, x, both, summed, new, shared):
        """As a stack of matrices, with `x` on either side. Size 1 stands in for a missing row or column."""
        others = [a for a in self.letters[x] if a != summed]
        row = next((a for a in reversed(others) if a not in both), "_")
        stack, column, side = [a for a in others if a != row], new or "_", self.pick([1, -1])
        ours, theirs = [*stack, *[row, summed][::side]], [*stack, *[summed, column][::side]]
        if shared:
            shape = [self.sizes[a] if a in both + summed + new else 1 for a in theirs]
            other = self.tensor(shape if both else shape[-2:])
        else:
            other = self.aligned(self.operand(both + summed + new, x.run), theirs)
        y = self.let("{} @ {}", *[self.aligned(x, ours), other][::side], run=x.run)
        out = [a for a in [*stack, *[row, column][::side]] if a != "_"]
        return self.named(self.reshaped(y, self.shape(out)), out)

    def without(self, x, letters):
        if self.chance(65):
            return self.contracted(x, letters)
        name = self.pick(["mean", "mean", "sum", "max", "min", "logsumexp"])
        y = self.let("ops.{1}({0}, {2})", x, name, self.places(x, letters))
        return self.named(y, [a for a in self.letters[x] if a not in letters])

    # Moves. Each gives a value with the letters of `x`, in any order.

    def pointwise(self, x):
        return self.like(x, self.pick(UNARY), x)

    def scaled(self, x):
        options = [*BINARY, "{} * ops.sigmoid({})", "{} * ops.sigmoid({})"]
        if self.chance(15):
            return self.like(x, "{} * ops.exp(-ops.abs({} * {}))", x, self.against(x), self.against(x))
        return self.like(x, self.pick(options), x, self.against(x))

    def outer(self, x):
        first = self.subset(self.letters[x], whole=0)
        second = "".join(a for a in self.letters[x] if a not in first or (a in self.kept and self.chance(40)))
        form = self.pick(["{0} + {1} * {2}", "{0} - {1} * {2}", "{1} * {2} + {0}", "{1} * {2} - {0}"])
        return self.like(x, form, x, self.against(x, first), self.against(x, second))

    def corrected(self, x):
        """As the delta rule does: read some axes out, and write the result back."""
        summed = self.subset(self.mixable(x))
        seen = self.without(x, summed)
        seen = self.pick([self.pointwise, self.scaled])(seen) if self.letters[seen] and self.chance(50) else seen
        return self.like(x, "{} - {} * {}", x, self.aligned(seen, self.letters[x]), self.against(x, summed))

    def mapped(self, x, old=None):
        """Through a square matrix, so that an axis meets itself."""
        shared, old = old is not None, old or self.pick(self.mixable(x))
        if math.prod(x.shape) * self.sizes[old] > _MOST_ELEMENTS:
            return self.corrected(x)
        self.sizes["z"] = self.sizes[old]
        y = self.contracted(x, old, "z", shared)
        self.letters = {each: axes for each, axes in self.letters.items() if each is y or "z" not in axes}
        return self.named(y, self.letters[y].replace("z", old))

    def weighted(self, x):
        return self.mapped(x, max(self.letters[x], key=self.sizes.get))

    def normalised(self, x):
        axes = self.places(x, self.subset(self.mixable(x), whole=30))
        forms = [
            "{0} - ops.mean({0}, {1}, keepdims=True)",
            "{0} / ops.sqrt(1 + ops.sum({0} * {0}, {1}, keepdims=True))",
        ]
        forms += ["{0} - ops.max({0}, {1}, keepdims=True) * ops.tanh(ops.min({0}, {1}, keepdims=True))"]
        return self.like(x, self.pick(forms), x, axes)

    def softened(self, x):
        letters = self.subset(self.mixable(x), whole=30)
        if self.chance(35):
            return self.like(x, "ops.cumsum({}, {}) / {}", x, self.place(x, letters[0]), self.sizes[letters[0]])
        return self.like(x, "ops.{1}({0}, {2})", x, self.pick(["softmax", "log_softmax"]), self.places(x, letters))

    def rearranged(self, x, axis):
        """The indices of one axis in another order, or some of them replaced."""
        size, before = x.shape[axis - 1], ":, " * axis
        at, options = self.pick([1, size // 2, size - 1]), ["{0}[{1}::-1]"]
        if size > 1:
            options += [
                "ops.concat([{0}[{1}{3}:], {0}[{1}:{3}]], {2})",
                "ops.concat([{0}[{1}::2], -{0}[{1}1::2]], {2})",
            ]
            options += ["ops.concat([{0}[{1}:{3}], ops.tanh({0}[{1}:{4}:-1])], {2})"]
            options += ["ops.concat(ops.split({0}, [{3}, {5}], {2})[::-1], {2})"]
        if size % 2 == 0:
            options += ["ops.reshape(ops.stack([-{0}[{1}1::2], {0}[{1}::2]], {2} + 1), {6})"] * 2
        return self.let(self.pick(options), x, before, axis, at, at - 1, size - at, [-1, *x.shape])

    def moved(self, x):
        return self.named(self.rearranged(x, self.place(x, self.pick(self.mixable(x)))), self.letters[x])

    def regrouped(self, x):
        """Merge two axes or split one, work on that, and go back."""
        axis, sizes = self.place(x, self.pick(self.mixable(x))), list(x.shape)
        factors = [n for n in (2, 3, 4, 8, 16, 5) if sizes[axis - 1] % n == 0]
        if factors and len(sizes) < 4 and self.chance(50):
            sizes[axis - 1 : axis] = [n := self.pick(factors), sizes[axis - 1] // n][:: self.pick([1, -1])]
        else:
            axis = max(min(axis, len(sizes) - 1), 1)
            sizes[axis - 1 : axis + 1] = [math.prod(sizes[axis - 1 : axis + 1])]
        y, work = self.reshaped(x, tuple(sizes)), self.pick(["pointwise", "input", "softmax", "mean", "move", "turn"])
        if work == "input":
            y = self.let(
                self.pick(BINARY[:5]), y, self.tensor(sizes) if self.chance(60) else self.given(y.shape, y.run)
            )
        elif work == "move":
            y = self.rearranged(y, axis)
        else:
            forms = {"pointwise": "ops.tanh({0})", "softmax": "ops.softmax({0}, {1})"}
            forms |= {"mean": "{0} - ops.mean({0}, {1}, keepdims=True)", "turn": "ops.swapaxes({0}, {1}, -1)"}
            y = self.let(forms[work], y, axis)
        return self.named(self.let("ops.reshape({}, {})", y, [-1, *x.shape]), self.letters[x])

    def turned(self, x):
        """Axes of one size change places; or the value is only written in another order."""
        axes = self.letters[x]
        y = self.let("{}", self.aligned(x, order := self.shuffled(axes)))
        return self.named(y, axes if self.shape(order) == x.shape else order)

    def combined(self, x):
        axes = self.letters[x]
        y = self.pick([y for y, own in self.letters.items() if set(own) <= set(axes)][::-1][:20])
        return self.like(x, self.pick(BINARY), x, self.on_run(self.aligned(y, axes), x.run))

    def masked(self, x):
        if self.chance(50):
            top = self.let("ops.max({}, {}, keepdims=True)", x, self.places(x, self.subset(self.mixable(x))))
            return self.like(x, "ops.where({0}, {1} * 0.5, {1})", self.let("{} > {}", top, x), x)
        condition = self.let("{} > {}", x, self.against(x))
        return self.like(x, "ops.where({}, {}, {})", condition, x, self.against(x) if self.chance(60) else 0.25)

    def with_own_gradient(self, x):
        if self.chance(40):
            return self.like(x, "{0} * 0.5 + custom.spike({0}, {1})", x, self.against(x))
        forms = ["custom.mirrored_gradient({})", "custom.clipped_gradient({})", "{0} * ops.tanh({0}.detach())"]
        return self.like(x, self.pick(forms), x)

    def attended(self, x):
        y = self.scaled(self.named(self.on_run(x, self.run), self.letters[x])) if not x.run else x
        if self.chance(50):
            size = math.prod(y.shape)
            form = "ops.reshape(ops.sequence_conv({}, {}, padding_start=-1), {})"
            y = self.like(y, form, self.flat(y), self.tensor((3 * size, size)), [-1, *y.shape]) if size < 130 else y
        scores = self.aligned(self.without(y, self.subset(self.mixable(y))), self.letters[y])
        if self.chance(25):
            top = self.on_run(self.let("ops.sequence_pool({}, 'max')", scores, run=""), self.run)
            y = self.like(y, "ops.where({}, {}, {})", self.let("{} > {}", top, scores), y, top)
        else:
            y = self.like(y, "{} * ops.sequence_softmax({})", y, scores)
        return (
            y
            if x.run
            else self.named(self.let("ops.sequence_pool({}, {})", y, self.pick(POOLS), run=""), self.letters[y])
        )

    def latched(self, x):
        """Through a boolean memory."""
        if x.run:
            return self.masked(x)
        memory = self.declare("m", "b", x.shape)
        self.latches[memory] = self.tensor((len(self.lengths), *x.shape), "b", shared=False), self.let("{} > 0.1", x)
        return self.like(x, "ops.where({}, {}, {})", memory, x, self.against(x))

    def widened(self, x):
        return self.like(x, "ops.tanh({}.astype('float64')).astype('{}')", x, self.dtype)

    # The block

    def memory(self, letters, run=""):
        shape, way = self.shape(letters), self.pick(["given", "given", "filled", "learnt"])
        if way == "given" or self.generating:
            levels = [self.runs[run]] if run else []
            init = self.tensor((sum(levels[0]) if run else len(self.lengths), *shape), "f", levels, shared=False)
        else:
            init = self.learnt(shape, True) if way == "learnt" else self.pick([0.0, 0.5])
        self.block.memories[x := self.named(self.declare("m", "f", shape, run), letters)] = init
        return x

    def updated(self, memory):
        if memory is not next(iter(self.block.memories)) and self.chance(40):  # it takes another's value, old or new
            sources = [x for x, axes in self.letters.items() if sorted(axes) == sorted(self.letters[memory])]
            x = self.pick([x for x in sources if x.run == memory.run][:9])
        else:
            x = memory
            for _ in range(self.pick([1, 2, 2, 3] if len(self.block.memories) == 1 else [1, 1, 2])):
                x = getattr(self, self.pick(self.moves + ["attended"] * 15 * self.attending))(x)
            x = self.outer(x) if self.chance(30) else x
            for other in list(self.block.memories)[1:] if self.tidy and len(x.shape) == len(self.axes) else ():
                x = self.like(x, "{} + {}", x, self.on_run(self.aligned(other, self.letters[x]), x.run))  # one tiling
            x = self.like(x, self.pick(["ops.tanh({})", "{} * 0.5", "{} * 0.5", "{}"]), x)
        return self.named(self.aligned(x, self.letters[memory]), self.letters[memory])

    def read_out(self, x):
        if self.chance(10):
            return x
        free = self.mixable(x)
        y = self.without(x, self.subset(free, whole=50))
        return self.pick([self.pointwise, self.scaled])(y) if self.letters[y] and self.chance(30) else y

    def program(self):
        block, runs = self.block, ["", "d"] if self.attending and self.run == "d" else [""]
        first = self.subset(self.axes, whole=0)
        self.named(self.given(self.shape(first)), first)
        if self.attending:
            self.operand(self.subset(self.axes, whole=0), self.run)
        memories = [self.memory(self.axes, self.pick(runs))]
        for _ in range(self.pick([0, 0, 0, 1, 1, 2])):
            letters = self.axes if self.chance(50) else "".join({*self.kept, *self.subset(self.axes)})
            memories.append(self.memory("".join(self.shuffled(sorted(letters))), self.pick(runs)))
        updates = [self.updated(x) for x in memories]
        if len(updates) > 1 and updates[0][1:] == updates[1][1:] and self.chance(35):
            updates[:2] = updates[1::-1]
        block.updates = [x.name for x in updates] + [new.name for _, new in self.latches.values()]
        block.memories |= {x: init for x, (init, _) in self.latches.items()}
        sources = updates * 3 + memories + [x for x, axes in self.letters.items() if axes and x.name[0] == "v"][-3:]
        block.outputs = [self.read_out(self.pick(sources)) for _ in range(self.pick([1, 1, 1, 2, 0]))]
        if self.generating:
            block.max_steps = max(self.lengths)
            first = self.let("{}[:, :1]", self.flat(self.on_run(updates[0], "")))
            block.stop = self.let("{} > {}", first, self.pick([0.2, 0.6, -0.1])).name
        block.reverse = not self.generating and self.chance(25)
        return self.finished(block, [1, 1, 2, 3])


@st.composite
def shaped_programs(draw):
    return ShapedWriter(draw).program()
