"""The base class of every generated optimiser."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.dispatch import anomaly
from ..core.dispatch.arrays import is_cupy, namespace
from ..core.spec.hints import Tree
from . import state as optimizer_state
from .clipping import clipping_scales
from .options import OPTIONS, add_keywords
from .rule import Prepared, Rule
from .slots import Work, fast_validate, make_slots, match, validate


class Optimizer:
    """Updates params in place. Its settings, such as ``lr``, are attributes that may change between steps."""

    _rule: ClassVar[Rule]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "_rule" in vars(cls) and cls._rule.is_version_1:
            defaults = {name: OPTIONS[name] for name in cls._rule.options}
            add_keywords(cls, defaults, lambda self, options: vars(self).update(options))

    def __init__(self, params: Tree) -> None:
        prepared = self._rule.prepare(self._settings())
        self._slots, self._absent = make_slots(self._rule.name, params)
        for slot in self._slots:
            slot.allocate(prepared)

    def step(self, grads: Tree) -> None:
        """Takes one step. ``grads`` has the params' structure, or is a flat list; a None skips its param.

        A step that is refused changes nothing.
        """
        name = self._rule.name
        prepared = self._rule.prepare(self._settings())
        matched = match(name, self._slots, self._absent, grads)
        work = fast_validate(self._slots, matched)
        if work is None:
            work = validate(self._slots, matched)
            _refuse_capture(name, prepared, work)
        if anomaly.is_watching():
            for slot, _, grad in work:
                anomaly.check(name, f"gradient of param {slot.label}", [grad])
        limit = prepared.max_grad_norm
        scales = clipping_scales(work, limit) if limit else [None] * len(work)
        calls = []
        for (slot, param, grad), scale in zip(work, scales, strict=True):
            slot.allocate(prepared)
            calls.append(prepared.call(param, grad, slot.state, scale, slot.step + 1, slot.index))
        prepared.update.run_many(calls)
        for slot, _, _ in work:
            slot.step += 1

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the state, as a flat dict of arrays for ``numpy.savez``."""
        return optimizer_state.save(self._rule, self._settings(), self._slots)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what ``state_dict`` gave, settings included. A state that is refused changes nothing."""
        for name, value in optimizer_state.restore(self._rule, state, self._settings(), self._slots).items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        settings = "".join(
            f", {name}={value!r}" for name, value in self._rule.stated(self._settings()).items()
        )
        return f"{type(self).__name__}({len(self._slots)} param(s){settings})"

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """A pickle from opkiln 0.1 lacks the later settings, and holds each param's state as a list."""
        vars(self).update(self._rule.implied | attributes)
        for index, slot in enumerate(self._slots):
            if isinstance(slot.state, list):
                slot.index, slot.state = index, dict(zip(self._rule.state, slot.state, strict=False))

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._rule.settings}

    if not TYPE_CHECKING:  # a type checker that saw this method would let every misspelling through

        def __setattr__(self, name: str, value: Any) -> None:
            """Refuses a misspelt setting, which steps would ignore. A user's subclass may have any."""
            rule, is_generated = self._rule, "_rule" in vars(type(self))
            if is_generated and not (name in rule.settings or name.startswith("_") or hasattr(self, name)):
                raise AttributeError(
                    f"{rule.name}: there is no setting {name!r}; it has {', '.join(rule.settings) or 'none'}"
                )
            object.__setattr__(self, name, value)


def _refuse_capture(name: str, prepared: Prepared, work: Work) -> None:
    """A CUDA graph holds scalars by value, so each replay would repeat this step's number."""
    counting = (param for _, param, _ in work if is_cupy(param) and prepared.reads_step(param))
    for param in {param.device.id: param for param in counting}.values():
        with param.device:
            if namespace(param).cuda.get_current_stream().is_capturing():
                raise RuntimeError(
                    f"{name}: a step cannot be captured in a CUDA graph, because every "
                    "replay would repeat its step number; call step() after launching the graph"
                )
