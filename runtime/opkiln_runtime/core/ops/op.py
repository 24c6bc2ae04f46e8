"""The one kind of op. It runs its steps, says what its gradients read, and gives its derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Protocol

from ..dispatch.launcher import Launcher
from ..spec.description import OutputKind
from ..spec.kernel import Step

Flags = tuple[bool, ...]
# Leads from a backward to a higher derivative. For each order it has the results that were given a
# cotangent, and the slots of the operands whose gradients were asked for.
Path = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


class Runner(Protocol):
    """An op on one library's arrays. `run` is as a launcher's."""

    run: Callable[..., Any]


class Op:
    """Each step reads the op's operands and what the steps before it wrote, or the first few of those. The
    last step writes the results.

    A derivative reads the operands and then a cotangent or None for each result. It writes gradients.
    """

    def __init__(
        self,
        *steps: Step,
        backward: Op | None = None,
        saving: Op | None = None,
        keeps: bool = False,
        higher: Callable[[Path], Sequence[Step]] | None = None,
        path: Path = (),
        counter: Op | None = None,
    ) -> None:
        """`backward` is the derivative, if it was generated with the op. `higher` generates any other.

        `saving` is the same op with more results, its residuals, which its own `backward` reads last. An op
        that `keeps` what its earlier steps wrote has that as its last results.

        A loss's `counter` finds how many of its results are not ignored.
        """
        *earlier, last = self.steps = steps
        temporaries = [write for step in earlier for write in step.writes]
        self.spec, self.reads = last.op, last.reads[: len(last.reads) - len(temporaries)]
        self.writes = [*last.writes, *temporaries] if keeps else last.writes
        self.differentiated = last.differentiated
        self.backward, self.saving, self.counter = backward, saving or self, counter
        # Residuals that are gradients are scaled in place, so a second backward must find them again.
        self.spends_residuals = saving is not None and bool(saving.differentiated)
        self._keeps, self._higher, self._path = keeps, higher, path
        self._derivatives: dict[Path, Op | None] = {}
        self._launchers: dict[type[Launcher], list[Launcher]] = {}

    def launchers(self, library: type[Launcher]) -> list[Launcher]:
        if library not in self._launchers:
            self._launchers[library] = [*map(library, self.steps)]
        return self._launchers[library]

    def runner(self, library: type[Launcher]) -> Runner:
        """An op of one step is that step's launcher, whose `run` is in C++ for a call that it has seen."""
        launchers = self.launchers(library)
        return _Steps(launchers, self._keeps) if len(launchers) > 1 else launchers[0]

    def wanted(self, needed: Sequence[bool]) -> Flags:
        """The option that has it write the gradients of the `needed` operands, and no others."""
        writes = self.steps[-1].writes
        return tuple([write.kind is not OutputKind.GRADIENT or needed[write.slot] for write in writes])

    def unsaved(self, needed: Sequence[bool]) -> list[int]:
        """The slots of the inputs of which the `needed` gradients read only the shape and the dtype."""
        if self.backward is None:
            return []
        return sorted(self.backward.steps[-1].unneeded(self.backward.wanted(needed)))

    def derivative(self, cotangents: Sequence[object], needed: Sequence[bool]) -> Op | None:
        """The op for the `needed` operands' gradients, given the cotangents that are not None.

        It is None if they are all 0.
        """
        if self.backward is not None:
            return self.backward
        if self._higher is None:
            raise NotImplementedError(f"{self.spec.name}: {self.steps[-1].why_no_derivative}")
        given = tuple([index for index, cotangent in enumerate(cotangents) if cotangent is not None])
        path = (*self._path, (given, tuple(compress(range(len(self.reads)), needed))))
        if path not in self._derivatives:
            steps = self._higher(path)
            counts = [step for step in self.steps[:1] if _is_count(step)]
            self._derivatives[path] = Op(*counts, *steps, higher=self._higher, path=path) if steps else None
        return self._derivatives[path]


def _is_count(step: Step) -> bool:
    return step.writes[0].kind is OutputKind.COUNT


class _Steps:
    def __init__(self, launchers: Sequence[Launcher], keeps: bool) -> None:
        self._earlier = [(each, len(each.kernel.reads), _is_count(each.kernel)) for each in launchers[:-1]]
        self._last, self._keeps = launchers[-1], keeps
        self.run: Callable[..., Any] = self._run

    def _run(
        self, operands: tuple[Any, ...], params: Sequence[Any], out: Any, wanted: Any = None, **options: Any
    ) -> Any:
        values = operands
        for launcher, reads, is_count in self._earlier:
            if is_count and not (isinstance(how := options["reduction"], str) and how == "mean"):
                values += (None,)  # only a mean divides by it
            else:
                written = launcher.run(values[:reads], params, None, **options)
                values += written if type(written) is tuple else (written,)
        if wanted is not None:
            options["wanted"] = wanted
        results = self._last.run(values, params, out, **options)
        return as_tuple(results) + values[len(operands) :] if self._keeps else results


def as_tuple(results: Any) -> tuple[Any, ...]:
    """What `run` gives, which is a tuple only if there are several results."""
    return results if type(results) is tuple else (results,)
