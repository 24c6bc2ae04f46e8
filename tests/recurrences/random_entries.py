"""Random entries with named axes, most of them recurrences whose states stay bounded."""

import random

_FORMS = ["({} + {})", "({} - {})", "tanh({}) * {}", "sigmoid({}) * {}", "sin({} + {})", "softplus({}) * {}"]
_REDUCTIONS = ["sum({}) / 4", "mean({})", "max({})", "rsqrt(1 + sum(({}) ** 2))"]
_SHUFFLES = ["concat({0}[-1:], {0}[:-1])", "concat({0}[1::2], {0}[::2])"]


class RandomEntry:
    """`entry` is as a schema has it. `axes` has the names of each array's axes."""

    def __init__(self, seed):
        self._random = rng = random.Random(seed)
        states = [f"h{index}" for index in range(rng.choice([0, 1, 1, 2, 3]))]
        self._row = ["n"] if rng.random() < 0.75 else []
        self._time = ["time"] if states else []
        self._outer = ["a", "b", "c"][: rng.choice([0, 1, 1, 2, 2, 3]) or not (states or self._row)]
        self.has_parts = bool(self._row) and rng.random() < 0.4
        self._shuffles = 2 * self.has_parts  # more would combine in too many ways
        every = [*self._time, *self._outer, *self._row]

        self.axes = {f"x{index}": self._some(every) for index in range(rng.randint(2, 4))}
        for axis in every:
            if not any(axis in own for own in self.axes.values()):
                rng.choice([*self.axes.values()]).append(axis)
        inputs = [*self.axes]
        self.axes |= {name: self._some([*self._outer, *self._row], 0.75) for name in states}
        self._unused = [*self.axes]
        self._readable = [*self.axes]
        if states and rng.random() < 0.5:
            self.axes["reset"] = ["time", *self._some(self._outer, 0.2)]

        lines = [f"{name} = {self._update(name)}" for name in states]
        outputs = [f"y{index}" for index in range(rng.choice([1, 1, 2, 3]))]
        for name in outputs:  # the last has all the outer axes, so that it can read what is left
            outer = self._outer if name == outputs[-1] else self._some(self._outer, 0.7)
            self.axes[name] = self._some([*self._time, *outer, *self._some(self._row, 0.5)], 1)
            lines.insert(rng.randint(0, len(lines)), f"{name} = {self._result(name, name == outputs[-1])}")
        if len(outputs) == 1:
            self.axes["result"] = self.axes.pop("y0")
            lines.append("y0")
        self.entry = {
            "inputs": [*inputs, *(["reset"] if "reset" in self.axes else [])],
            "axes": {name: " ".join(own) for name, own in self.axes.items()},
            "formula": lines,
            **({"row": "n"} if self._row else {}),
            **({"outputs": outputs} if len(outputs) > 1 else {}),
            **({"state": [{"name": h, "default": rng.choice([0, 0.5])} for h in states]} if states else {}),
        }

    def _some(self, axes, share=0.6):
        chosen = [axis for axis in axes if self._random.random() < share]
        return self._random.sample(chosen, len(chosen))

    def _fits(self, name, target):
        return {*self.axes[name]} <= {*self.axes[target], "time", "n"}

    def _read(self, name, along_row):
        if name in self._unused:
            self._unused.remove(name)
        if "n" not in self.axes[name]:
            return name
        if self._shuffles and self._random.random() < 0.4:
            self._shuffles -= 1
            return self._random.choice(_SHUFFLES if along_row else ["sum({}[1:]) / 4"]).format(name)
        return name if along_row else self._random.choice(_REDUCTIONS).format(name)

    def _value(self, target, along_row, depth):
        rng = self._random
        if not depth:
            if along_row and rng.random() < 0.1:
                return "(position / width)"
            names = [name for name in self._readable if self._fits(name, target)]
            return self._read(rng.choice(names), along_row) if names else "0.3"
        if self._row and rng.random() < 0.25:
            return f"sum(tanh({self._value(target, True, depth - 1)}) * cos(position)) / 4"
        parts = (self._value(target, along_row, rng.randrange(depth)) for _ in range(2))
        return rng.choice(_FORMS).format(*parts)

    def _update(self, name):
        rng, along_row, old = self._random, "n" in self.axes[name], name
        if along_row and self.has_parts and rng.random() < 0.7:
            old = f"concat({name}[1:], tanh({self._value(name, False, 0)}))"
        if "reset" in self.axes and self._fits("reset", name):
            old = f"where(reset, 0, {old})"
        gate, new = (self._value(name, along_row, depth) for depth in (1, 2))
        return f"sigmoid(tanh({gate})) * {old} + tanh(({new}) / 4)"

    def _result(self, name, is_last):
        along_row = "n" in self.axes[name]
        terms = [self._value(name, along_row, 2)]
        if is_last:
            terms += [f"sin({self._read(other, along_row)})" for other in [*self._unused]]
            terms += ["where(reset, 1, 0)"] if "reset" in self.axes else []
        return " + ".join(terms)
