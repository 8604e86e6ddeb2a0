"""Draw well-formed blocks. The first of any options is the simplest, which is what a failure shrinks towards."""

import math
import re
from itertools import count

import numpy as np
from hypothesis import strategies as st

from programs.in_numpy import Ops
from programs.program import Block, Learnt, Line, Program, Tensor, Value

WIDTHS = [1, 3, 2, 3, 4, 5, 8, 16, 17, 17, 33, 67] * 2 + [130]
SHAPES = [(n,) for n in WIDTHS] + [(), (2, 3), (3, 1), (1, 5), (2, 17), (2, 2, 3), (), (33, 2)]
UNARY = ["ops.tanh({})", "ops.sigmoid({})", "ops.relu({})", "ops.abs({})", "ops.softplus({})", "-{}", "{} ** 2"]
UNARY += ["{}.detach()", "{}.detach()", "ops.clip({}, -0.3, 0.4)", "1.5 - {}", "{} * 0.7", "ops.zeros_like({})"]
UNARY += ["ops.exp(-{0} * {0})", "ops.log(1 + {0} * {0})", "ops.sqrt(1 + {} ** 2)"]
UNARY += [f"ops.{name}({{}})" for name in ("sin", "cos", "erf", "silu", "gelu", "log_sigmoid")]
UNARY += ["ops.expm1(-{0} * {0})", "ops.log1p({0} * {0})", "ops.lgamma(1 + ops.sigmoid({}))"]
BINARY = ["{} + {}", "{} + {}", "{} * {}", "{} * {}", "{} - {}", "{} / (1 + {} ** 2)"]
BINARY += ["ops.maximum({}, {})", "ops.minimum({}, {})"]
MOVES = ["unary", "binary", "products"] * 2 + ["attend", "joined", "cut", "reduced", "choice", "integers", "softmax"]
MOVES += ["several_axes", "custom"]
THEMES = MOVES[3:] + ["attend"] * 5 + ["nested", "unfusable"] * 2 + ["convolved"] * 3
POOLS = ["'sum'", "'sum'", "'average'", "'sqrt'", "'max'", "'first'", "'last'", "'max', -1.0"]


class Writer:
    """Writes a program line by line. Shapes come from running each line on `samples`."""

    def __init__(self, draw, most_lines):
        self.draw, self.most_lines, self.numbers = draw, most_lines, count()
        self.tensors, self.samples, self.block, self.values, self.used = [], {}, None, [], set()
        self.dtype, self.theme = self.pick(["float64"] * 5 + ["float32"]), self.pick(THEMES)
        sequences, longest = self.pick(
            [(self.pick([1, 2, 3, 4, 5, 7]), 4)] * 14 + [(0, 0), (2, 110), (53, 3), (101, 2)]
        )
        self.lengths = self.some_lengths(sequences, longest)
        self.runs, self.recurrent = {}, set()

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def chance(self, percent):
        return self.pick(range(20)) >= 20 - percent // 5

    def some_lengths(self, number, longest):
        if number < 8 and longest < 8:
            return [self.pick([*range(1, longest + 1), 2, 3, 0]) for _ in range(number)]
        rng = np.random.default_rng(self.pick(range(50)))
        return (rng.integers(longest // 2, longest + 1, number) * (rng.random(number) > 0.03)).tolist()

    def tensor(self, shape, kind="f", lengths=(), shared=True):
        """Now and then one that is in use already."""
        fields = {"f": self.dtype, "i": "int64", "b": "bool"}[kind], tuple(shape), list(lengths)
        if (alike := [x for x in self.tensors if x[1:4] == fields and x.shared == shared]) and self.chance(35):
            return self.pick(alike).name
        name = f"{'w' if shared else 'x'}{next(self.numbers)}"
        self.tensors.append(Tensor(name, *fields, kind == "f" and not self.chance(30), shared))
        self.samples[name] = np.ones(shape, fields[0])
        return name

    def declare(self, prefix, kind, shape, run=""):
        self.values.append(x := Value(f"{prefix}{next(self.numbers)}", kind, shape, run))
        self.samples[x.name] = np.ones((1, *shape), {"f": float, "i": int, "b": bool}[kind])
        return x

    def let(self, template, *args, run=None, results=1):
        """Add a line. It has the run of its first argument unless told otherwise."""
        names = [f"v{next(self.numbers)}" for _ in range(results)]
        self.block.body.append(line := Line(", ".join(names), template.format(*(getattr(x, "name", x) for x in args))))
        self.used.update(words := re.findall(r"\w+", line.expression))
        self.recurrent.update(names if self.recurrent.intersection(words) else [])
        Ops().assign(line, self.samples)
        for name in names:
            y = self.samples[name]
            self.values.append(Value(name, y.dtype.kind, y.shape[1:], args[0].run if run is None else run))
        return self.values[-self.pick(range(1, results + 1)) if results > 1 else -1]

    def some(self, fits=lambda x: True):
        """Mostly a value that nothing uses yet, so that little of a program is dead."""
        options = [x for x in reversed(self.values) if fits(x)] or self.values
        fresh = [x for x in options if x.name not in self.used]
        return self.pick((fresh if fresh and not self.chance(35) else options)[:99])

    def on_run(self, x, run):
        if x.run and x.run != run:
            x = self.let("ops.sequence_pool({}, {})", self.floating(x), self.pick(POOLS), run="")
        if x.run != run:
            x = self.let("ops.sequence_expand_as({}, {})", x, self.some(lambda y: y.run == run), run=run)
        return x

    def reshaped(self, x, shape):
        return x if x.shape == shape else self.let("ops.reshape({}, {})", x, [-1, *shape])

    def flat(self, x):
        return self.reshaped(x, (math.prod(x.shape),))

    def floating(self, x):
        if x.kind == "i" and x.shape in ((), (1,), (3,)) and not self.chance(30):
            return self.let("ops.embedding({} % 5, {})", x, self.tensor((5, self.pick(WIDTHS))))
        return x if x.kind == "f" else self.let("{}.astype('{}')", x, self.dtype)

    def weight(self, depth, width):
        return f"ops.transpose({self.tensor((width, depth))})" if self.chance(10) else self.tensor((depth, width))

    def fitted(self, x, kind, shape, run):
        """A value of this description, made from `x`."""
        if (x.kind, x.shape, x.run) == (kind, shape, run):
            return x
        if kind == "i" and math.prod(shape) == 1 and x.kind == "f":
            x = self.let("ops.argmax({}, 1)", self.flat(self.on_run(x, run)))
            return self.reshaped(x, shape)
        x, width = self.floating(self.on_run(x, run) if x.run else x), math.prod(shape)
        if (have := math.prod(x.shape)) > width and self.chance(50):
            start = self.pick(range(min(have - width + 1, 70)))
            x = self.let("{}[:, {}:{}]", self.flat(x), start, start + width)
        elif have != width:
            x = self.let("{} @ {}", self.flat(x), self.weight(have, width))
        x = self.on_run(self.reshaped(x, shape), run)
        x = x if kind == "f" else self.let("{} > 0.1", x)
        return self.let("{}.astype('int64')", x) if kind == "i" else x

    def partner(self, x, kind="f", broadcast=True):
        shape = tuple(1 if broadcast and self.chance(15) else n for n in x.shape)
        if broadcast and kind == "f" and self.chance(20):
            return self.tensor(self.pick([shape, (1, *shape), shape[-1:], ()]))
        if self.chance(50):
            return self.fitted(self.some(lambda y: y != x), kind, shape, x.run)
        return self.fitted(self.some(lambda y: (y.kind, y.shape) == (kind, shape)), kind, shape, x.run)

    def axis(self, x):
        return self.pick(range(len(x.shape), 0, -1))

    def unary(self, x):
        return self.let(self.pick(UNARY), x)

    def binary(self, x):
        return self.let(self.pick(BINARY), *[x, self.partner(x)][:: self.pick([1, -1])], run=x.run)

    def products(self, x):
        width, terms = self.pick(WIDTHS + [1] * 6 * bool(x.run)), []
        for y in [x] + [self.some() for _ in range(self.pick([0, 1, 1, 2]))]:
            y = self.flat(self.floating(self.on_run(y, x.run)))
            terms.append(
                y.name if y.shape == (width,) and self.chance(40) else f"{y.name} @ {self.weight(*y.shape, width)}"
            )
        if self.chance(50):
            terms.insert(self.pick(range(len(terms) + 1)), self.tensor(self.pick([(width,), (1, width), (), (1,)])))
        return self.let(" + ".join(terms), run=x.run)

    def choice(self, x):
        condition = self.let("{} > {}", x, self.partner(x)) if self.chance(50) else self.partner(x, "b")
        if self.chance(25):
            condition = self.let(self.pick(["{} & ~{}", "{} | {}", "{} != {}"]), condition, self.partner(x, "b"))
        return self.let("ops.where({}, {}, {})", condition, x, self.partner(x) if self.chance(70) else 0.25)

    def integers(self, x):
        a = self.let(f"{self.block.name}.step_idx", run="") if self.chance(60) else self.fitted(x, "i", (1,), x.run)
        b = self.fitted(self.some(lambda y: y.kind == "i"), "i", (1,), a.run)
        return self.let(self.pick(["({} + {}) % 7", "({} * 3 - {}) % 4", "{} // 2 + {} % 2", "{} == {}"]), a, b)

    def joined(self, x):
        axis, parts = self.axis(x), [x]
        if self.chance(30):
            return self.let(
                "ops.stack([{}, {}], {})", x, self.partner(x, broadcast=False), axis + self.pick([0, 0, 0, 1])
            )
        for _ in range(self.pick([1, 1, 2])):
            y = self.some()
            shape = (*x.shape[: axis - 1], y.shape[-1] if axis == len(x.shape) == len(y.shape) else 2, *x.shape[axis:])
            y = self.tensor((1, *shape)) if self.chance(10) else self.fitted(y, "f", shape, x.run)
            parts.insert(self.pick([1, 0]), y)
        return self.let(f"ops.concat([{', '.join(['{}'] * len(parts))}], {axis})", *parts, run=x.run)

    def cut(self, x):
        size = x.shape[(axis := self.axis(x)) - 1]
        at = self.pick(range(min(size, 70)))
        if at and self.chance(60):
            sizes = [size // 2] * 2 if size % 2 == 0 else [at, size - at]
            return self.let("ops.split({}, {}, {})", x, sizes, axis, results=2)
        steps = ["::-1", "::2", f"{at}::3", f"{at}::-2"]
        return self.let(
            "{}[{}{}]", x, ":, " * axis, self.pick([f"{at}:", f":{at + 1}", f"{at // 2}:{at + 1}", at, *steps])
        )

    def reduced(self, x):
        name = self.pick(["sum", "sum", "mean", "max", "max", "min", "logsumexp", "cumsum"])
        if name == "cumsum":
            return self.let("ops.cumsum({}, {})", x, self.axis(x))
        return self.let("ops.{1}({0}, {2}, keepdims={3})", x, name, self.axis(x), not self.chance(35))

    def softmax(self, x):
        return self.let("ops.{1}({0}, {2})", x, self.pick(["softmax", "softmax", "log_softmax"]), self.axis(x))

    def several_axes(self, x):
        if len(x.shape) < 3:
            x = self.fitted(x, "f", self.pick([(2, 3), (3, 2, 2), (2, 3, 1), (2, 2, 17), (4, 1)]), x.run)
        if len(x.shape) > 2:
            x = self.let("ops.transpose({}, {})", x, [0, 2, 1, *range(3, len(x.shape) + 1)])
        return self.pick([self.reduced, self.binary, self.cut, self.softmax, self.joined])(x)

    def attend(self, x):
        if not (run := x.run or self.some(lambda y: y.run).run):
            return self.binary(x)
        x = self.binary(self.on_run(x, run))
        x = self.pick([self.products, self.unary, self.reduced, self.cut, self.joined, self.choice])(x)
        x = self.binary(self.let("ops.sequence_softmax({})", x)) if self.chance(50) else x
        return self.on_run(x, "")

    def custom(self, x):
        if self.chance(50):
            return self.let("custom.spike({}, {})", x, self.partner(x))
        return self.let(self.pick(["custom.mirrored_gradient({})", "custom.clipped_gradient({})"]), x)

    def convolved(self, x):
        if not (run := x.run or self.some(lambda y: y.run).run):
            return self.unary(x)
        x, taps = self.flat(self.on_run(x, run)), self.pick([3, 1, 2, 5])
        weight = self.tensor((taps * x.shape[0], self.pick(WIDTHS)))
        return self.let("ops.sequence_conv({}, {}, padding_start={})", x, weight, self.pick([-1, 0, 1 - taps, 2]))

    def unfusable(self, x):
        options = [f"ops.top_k({{}}, {min(x.shape[-1], 2)})[0]"] * 2
        options += ["ops.sequence_reverse({})"] * 2 * bool(x.run)
        if len(x.shape) == 2:
            options += ["ops.transpose({}, [0, 2, 1])", f"{{}} @ {self.tensor((x.shape[-1], 3))}"]
        return self.let(self.pick(options), x)

    def nested(self, x):
        outer, values, run = self.block, self.values, self.some(lambda y: y.run).run
        steps = [self.on_run(y, run) for y in [x, self.some()][: self.pick([1, 2])]] if run else []
        statics = [self.some() for _ in range(self.pick([0, 1]))]
        inits = [self.on_run(self.some(), "") for _ in range(self.pick([1, 0, 2] if run else [1, 2]))]
        self.used.update(y.name for y in steps + statics + inits)
        block = self.write_block(steps, statics, inits, 3, inner=True)
        self.block, self.values = outer, values
        outer.body.append(block)
        results = [self.declare("r", y.kind, y.shape, run or block.name) for y in block.outputs]
        block.results = [y.name for y in results + [self.declare("r", y.kind, y.shape) for y in block.memories]]

    def learnt(self, shape, may_broadcast):
        if may_broadcast and self.chance(40):
            return Learnt("value", self.tensor(shape[-1:]))
        return Learnt("init", self.tensor(self.pick([shape, (1, *shape)]) if shape else (1,)))

    def write_block(self, steps, statics, inits, most_lines, inner=False):
        self.block = block = Block(f"rnn{next(self.numbers)}" if inner else "rnn")
        self.values, self.samples[block.name] = [], type("Sample", (), {"step_idx": np.ones((1, 1), int)})
        block.reverse = bool(steps) and self.chance(30)
        block.max_steps = None if steps else self.pick([2, 3, 5, 5, 1, 0, 3 if inner else 20])
        block.steps = {self.declare("s", x.kind, x.shape, "" if inner else x.run): x.name for x in steps}
        block.statics = {self.declare("c", *x[1:]): x.name for x in statics}
        for x in inits:
            filled = x.kind == "f" and (self.dtype == "float32" or any(s.kind == "f" for s in steps))
            init = self.pick([0.0, 0.5]) if filled and (steps or statics) and self.chance(40) else x.name
            if x.kind == "f" and (steps or statics) and not inner and self.chance(15):
                init = self.learnt(x.shape, filled)
            block.memories[self.declare("m", *x[1:])] = init
        self.recurrent.update(x.name for x in block.memories)

        moves = MOVES + [self.theme] * 10 * (not inner)
        for _ in range(self.pick(range(1, most_lines + 1))):
            x = self.floating(self.some(lambda y: y.name in self.recurrent) if self.chance(60) else self.some())
            x = self.fitted(x, "f", (3,), x.run) if math.prod(x.shape) > 140 or len(x.shape) > 3 else x
            move = self.pick(moves)
            getattr(self, move)(x if x.shape or move in ("unary", "binary", "choice") else self.flat(x))

        loose = [x for x in self.values if x.name not in self.used and x.kind == "f" and not self.chance(25)]
        for memory in block.memories:
            if self.chance(
                10 if memory is next(iter(block.memories)) else 40
            ):  # it stays, swaps, or takes an input or another value as it is
                among = self.pick([block.memories, self.values])
                new = self.pick([x for x in among if x[1:] == memory[1:]][-99:])
                shared = not memory.run and self.chance(10)
                new = memory._replace(name=self.tensor((1, *new.shape), new.kind)) if shared else new
            else:
                new = self.fitted(loose.pop() if loose else self.some(), *memory[1:])
                while memory.kind == "f" and loose and not self.chance(30):
                    new = self.let(self.pick(BINARY[:5]), new, self.fitted(loose.pop(), *memory[1:]))
                if memory.kind == "f" and not self.chance(25):
                    new = self.let(self.pick(["ops.tanh({} + {})", "ops.tanh({})", "{} * 0.5 + {} * 0.5"]), new, memory)
            self.used.add(new.name)
            block.updates.append(new.name)
        if not steps and not self.chance(25):
            block.stop = self.fitted(self.some(), "b", (1,), "").name
        for _ in range(self.pick([1, 1, 2, 2, 3, 0] if inits else [1, 2])):
            y = self.pick(block.outputs) if block.outputs and self.chance(20) else self.some()
            block.outputs.append(self.on_run(y, "") if inner else y)
            self.used.add(y.name)
        return block

    def batch_input(self, outer, runs, like=None):
        kind = self.pick("ffffffffffffiib" if like is None else "fffffiib")
        shape = self.pick(SHAPES if kind == "f" else [(1,), (), (1,), (3,)])
        kind, shape = like[1:3] if like and self.chance(50) else (kind, shape)
        items, run = sum(outer[0]) if outer else len(self.lengths), self.pick(runs)
        if run and run not in self.runs:
            items_in_run = len(self.lengths) if run in "cd" else items
            self.runs[run] = self.some_lengths(items_in_run, 60 if items < 3 and self.chance(10) else 3)
        levels = outer + ([self.runs[run]] if run else [])
        if outer and run == "c":  # each step's sub-sequence is as long as the static input's sequence
            levels[1] = np.repeat(levels[1], outer[0]).tolist()
        name = self.tensor((sum(levels[-1]) if levels else items, *shape), kind, levels, shared=False)
        return Value(name, kind, shape, run)

    def program(self):
        steps = [
            self.batch_input([self.lengths], ["", "", "", "", "", "a", "c"])
            for _ in range(self.pick([1, 1, 2, 2, 3, 0]))
        ]
        statics = [self.batch_input([], ["", "", "c", "d"]) for _ in range(self.pick([0, 1, 1, 2]))]
        if self.theme in ("attend", "nested"):
            group, outer, runs = (steps, [self.lengths], "abc") if steps and self.chance(40) else (statics, [], "c")
            group.append(self.batch_input(outer, runs))
        inits = []
        for _ in range(self.pick([1, 1, 1, 2, 2, 2, 3, 3, 0 if steps else 1])):
            inits.append(self.batch_input([], [""], inits[-1] if inits else None))
        if self.theme == "convolved" or self.chance(5):
            statics.append(self.batch_input([], "d"))
            inits.append(self.batch_input([], "d"))
        return self.finished(self.write_block(steps, statics, inits, self.most_lines), [1] * 22 + [2, 3])

    def finished(self, block, threads):
        block.results = [f"y{i}" for i in range(len(block.outputs) + len(block.memories))]
        pulled = [name for name in block.results if not self.chance(25)]
        words = set(re.findall(r"\w+", "\n".join(block.source())))
        tensors, threads = [x for x in self.tensors if x.name in words], self.pick(threads)
        return Program(self.dtype, len(self.lengths), tensors, block, pulled, threads, self.pick(range(50)))


@st.composite
def programs(draw, most_lines=6):
    return Writer(draw, most_lines).program()
