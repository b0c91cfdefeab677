"""Random operators in plain maths. Their values stay near 1, and away from where a function has no slope."""

from dataclasses import dataclass
from random import Random

HEADER = """
batch = axis("batch_size", dynamic=True, at_most=64, typical=4)
row = axis("rows", {row}, at_most=1048576, typical=2048)
key = axis("keys", dynamic=True, at_least=1, at_most=1048576, typical=1024)
slot = axis("slots", at_most={slot}, typical=64)
dim = axis("width", at_most={dim}, typical={width})
unit = axis("units", at_most={unit}, typical={units})
halves = parts(left=dim, right=dim)
io = dtype(f32, f16, bf16)
"""
ORDER = ("batch", "row", "key", "slot", "unit", "dim")
TENSORS = [("row", "dim"), ("key", "dim"), ("unit", "dim"), ("dim", "unit"), ("row", "unit"), ("key", "unit")]
TENSORS += [("dim",), ("unit",), ("row",), ("key",), ("row", "unit", "dim"), ("row", "slot")]
UNARY = ["sigmoid({0})", "tanh({0})", "sin({0})", "cos({0})", "erf({0})", "softplus({0})", "exp(-{0} * {0})", "-{0}"]
UNARY += ["log(2 + {0} * {0})", "rsqrt(1 + {0} ** 2)", "{0} * sigmoid({0})", "sqrt(2 + tanh({0}))", "{0} * scale"]
UNARY += ["{0} * sqrt(scale) + (1 + scale) ** -0.5"]
BINARY = [
    "{0} + {1}",
    "{0} - {1}",
    "{0} * {1}",
    "{0} / (1 + {1} * {1})",
    "{0} * sigmoid({1})",
    "(1 + {0} * {0}) ** tanh({1})",
]
KINKED = ["maximum({0}, {1})", "where({1} > 0, {0}, 0.5 * {1})", "clamp({0}, -0.5, 0.75) * abs({1})"]
MASKS = [
    "position({0}) <= position({1})",
    "position({0}) > position({1}) - 9",
    "position({0}) % 3 != position({1}) % 2",
]
MOST_AXES = 3


@dataclass(frozen=True)
class Term:
    name: str
    axes: frozenset


class RandomMaths:
    """`text` is a spec with the operator `formula`, and `shape` has sizes that fill no block."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.ragged, self.params, self.lines, self.terms = random.random() < 0.2, {}, [], []
        self.batched, self.options = self.ragged or random.random() < 0.3, []
        limits = {
            "slot": random.choice([64, 4096]),
            "dim": random.choice([128, 256, 8192]),
            "unit": random.choice([64, 4096]),
        }
        typical = {"width": min(limits["dim"] // 2, 1024), "units": min(limits["unit"], 512)}
        self.limits = limits
        self.tensor(random.choice([("row", "dim"), ("row", "dim"), ("row", "unit", "dim")]))
        steps = [self.unary, self.binary, self.binary, self.reduce, self.normalise, self.product, self.product]
        steps += [self.product, self.mask, self.gather, self.halves, self.optional, self.running_sum, self.shift]
        count = random.randint(3, 7)
        while len(self.lines) < count:
            random.choice(steps)(self.terms[-1])
        last = self.terms[-1]
        while len(last.axes & {"row", "key", "slot"}) > 1:
            axis = max(last.axes & {"key", "slot"})
            last = self.assign(f"mean({last.name}, over={axis})", last.axes - {axis})
        others = [each for each in self.terms[1:-1] if each.name not in self.params and len(each.axes - {"batch"}) == 1]
        results = [last, *random.sample(others, min(len(others), random.randint(0, 1)))]
        types = ", ".join(self.typed("io" if each is last else "f32", each.axes) for each in results)
        params = [f"{name}: {kind}" for name, kind in self.params.items()] + self.options + ["scale: f32 = 0.75"]
        params += ["starts: Starts[row] = None"] * self.ragged
        body = [*self.lines, f"return {', '.join(each.name for each in results)}"]
        self.text = HEADER.format(row="ragged=batch" if self.ragged else "dynamic=True", **limits, **typical)
        self.text += f"\n\n@operator\ndef formula({', '.join(params)}) -> ({types}):\n" + "".join(
            f"    {line}\n" for line in body
        )
        self.shape = {
            "batch_size": random.randint(1, 3),
            "rows": random.choice([1, 7, 37, 150]),
            "keys": random.choice([1, 19, 300]),
        }
        self.shape |= {
            "slots": random.randint(1, 40),
            "width": random.choice([5, 16, 40, 72]),
            "units": random.randint(1, 36),
        }

    @staticmethod
    def typed(dtype, axes):
        names = axes if isinstance(axes, tuple) else sorted(axes, key=ORDER.index)
        return f"{dtype}[{', '.join(names)}]" if axes else dtype

    def with_batch(self, axes):
        return ("batch", *axes) if self.batched and {"row", "key"} & {*axes} else axes

    def tensor(self, axes):
        name, axes = f"x{len(self.params)}", self.with_batch(axes)
        self.params[name] = self.typed("io", axes)
        self.terms.append(Term(name, frozenset(axes)))
        return self.terms[-1]

    def assign(self, text, axes):
        self.terms.append(Term(f"v{len(self.lines)}", frozenset(axes)))
        self.lines.append(f"{self.terms[-1].name} = {text}")
        return self.terms[-1]

    def partner(self, suits):
        """An earlier value, or a new input."""
        known = [each for each in self.terms[:-1] if suits(each.axes)]
        fresh = [axes for axes in TENSORS if suits(frozenset(self.with_batch(axes)))]
        if known and (not fresh or self.random.random() < 0.4):
            return self.random.choice(known)
        return self.tensor(self.random.choice(fresh)) if fresh else None

    def axis_of(self, x, among=ORDER[1:]):
        return self.random.choice(sorted(x.axes & {*among}) or [None])

    def unary(self, x):
        self.assign(self.random.choice(UNARY).format(x.name), x.axes)

    def binary(self, x):
        if y := self.partner(lambda axes: axes <= x.axes or (x.axes <= axes and len(axes) <= MOST_AXES)):
            exact = x.name in self.params and y.name in self.params
            self.assign(self.random.choice(BINARY + KINKED * exact).format(x.name, y.name), x.axes | y.axes)

    def reduce(self, x):
        if axis := self.axis_of(x, ORDER[1 + self.ragged :]):
            name = self.random.choice(
                ["mean", "mean", "logsumexp", "max", "min"] if len(self.lines) < 2 else ["mean", "logsumexp"]
            )
            self.assign(f"{name}({x.name}, over={axis})", x.axes - {axis})

    def normalise(self, x):
        forms = [
            "softmax({0}, over={1})",
            "{0} * rsqrt(mean({0} * {0}, over={1}) + 0.1)",
            "{0} - 0.5 * mean({0}, over={1})",
        ]
        forms += ["exp({0} - max({0}, over={1})) / sum(exp({0} - max({0}, over={1})), over={1})"]
        if axis := self.axis_of(x):
            self.assign(self.random.choice(forms).format(x.name, axis), x.axes)

    def product(self, x):
        axis = self.axis_of(x)

        def suits(axes):
            return axis in axes and len((axes | x.axes) - {axis, "batch"}) <= MOST_AXES and bool(axes - x.axes)

        if axis and (y := self.partner(suits)):
            weighted = self.random.random() < 0.4 and len(x.axes) > 1
            text = f"dot(softmax({x.name}, over={axis}), {y.name}, over={axis})"
            self.assign(text if weighted else f"dot({x.name}, {y.name}, over={axis}) * 0.2", (x.axes | y.axes) - {axis})

    def mask(self, x):
        if len(axes := sorted(x.axes - {"batch"})) > 1:
            first, second = self.random.sample(axes, 2)
            test = self.random.choice(MASKS).format(first, second)
            forms = [f"where({test}, {x.name}, 0)", f"softmax(where({test}, {x.name}, -inf), over={first})"]
            self.assign(self.random.choice(forms), x.axes)

    def gather(self, x):
        if "idx" not in self.params and x.axes - {"batch"} == {"row", "dim"}:
            table = self.partner(lambda axes: axes == {*self.with_batch(("key", "dim"))})
            self.params["idx"] = self.typed("i32", self.with_batch(("row", "slot")))
            self.assign(f"gather({table.name}, key=idx)", x.axes | {"slot"})
            self.assign(f"dot({x.name}, {self.terms[-1].name}, over=dim) * 0.2", x.axes - {"dim"} | {"slot"})

    def shift(self, x):
        if x.axes - {"batch"} == {"row", "dim"}:
            self.assign(f"{x.name} - 0.5 * gather({x.name}, row=position(row) - 2)", x.axes)

    def halves(self, x):
        if {"row", "dim"} <= x.axes:
            self.params[name := f"x{len(self.params)}"] = self.typed("io", self.with_batch(("row", "halves")))
            self.assign(f"{x.name} * sigmoid({name}.left) + {name}.right", x.axes)

    def optional(self, x):
        if not self.options and (axis := self.axis_of(x, ("dim", "unit"))):
            self.options = [f"bias: Optional[io[{axis}]] = None"]
            self.assign(f"{x.name} + bias if bias else {x.name} * 0.5", x.axes)

    def running_sum(self, x):
        if axis := self.axis_of(x, [name for name, most in self.limits.items() if most <= 256]):
            self.assign(f"cumsum({x.name}, over={axis}, reverse={self.random.random() < 0.5}) * 0.3", x.axes)
