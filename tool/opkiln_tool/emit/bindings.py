"""An op's Python module: its functions, its tape shim, and its description for the runtime."""

from collections.abc import Mapping, Sequence

from ..graph.analysis import Analysis, Program, UpdateAnalysis, UpdateVariant, Variant
from ..graph.nodes import Node
from ..schema.model import Formula, Input, Param
from . import python
from .signature import Signature, Words, param_argument
from .text import literal, pack, render


def emit_op(analysis: Analysis, header: list[str], builtin: bool) -> dict[str, str]:
    op, signature = analysis.op, Signature(analysis)
    functions = [_gradient_functions(variant, signature.floats) for variant in analysis.variants]
    definitions = [function for _, written in functions for function in written]
    text = render(
        "op.py",
        header=header,
        builtin=builtin,
        analysis=analysis,
        op=op,
        sig=signature,
        w=signature.words,
        summary=op.doc or f"The op ``{op.name}``.",
        formula=formula_lines("Formula", op.formula),
        inputs=[_describe_input(item) for item in op.inputs],
        detached=_is_detached(analysis),
        results=[
            f"_rt.Result({literal(name)}{', per_row=True' * per_row})"
            for name, per_row in zip(op.outputs or ["result"], analysis.per_row, strict=True)
        ],
        numbers=[param.name for param in op.params if not param.choices],
        kernels=_selector(op.params),
        variants=[
            (_key(variant), [*_entries(variant.programs), *_extras(variant), f"gradients={pack(names)}"])
            for variant, (names, _) in zip(analysis.variants, functions, strict=True)
        ],
        functions=definitions,
        uses_ops=any("_opkiln" in line for function in definitions for line in function.body),
        counts=any("count" in variant.programs for variant in analysis.variants),
        statistics=any(variant.statistics for variant in analysis.variants),
        saved=[_saved(analysis, item) for item in analysis.float_inputs],
        forwarded=forwarded(analysis),
    )
    return {f"_ops/{op.name}.py": text}


def emit_optimizer(analysis: UpdateAnalysis, header: list[str]) -> dict[str, str]:
    optimizer = analysis.optimizer
    words = Words([optimizer.name, *(param.name for param in optimizer.params)])
    arguments = [param_argument(param, words) for param in optimizer.params]
    numbers = ["step", *(param.name for param in optimizer.params if not param.choices)]
    text = render(
        "optimizer.py",
        header=header,
        optimizer=optimizer,
        w=words,
        summary=optimizer.doc or f"The optimiser ``{optimizer.name}``.",
        formula=formula_lines("Update", optimizer.update),
        arguments=arguments,
        numbers=numbers,
        variants=[
            (
                v.suffix,
                _key(v),
                *_entries(v.programs),
                len(v.scalars),
                python.scalars(v.scalars, v.names, numbers),
            )
            for v in analysis.variants
        ],
    )
    return {f"_ops/{optimizer.name}.py": text}


def formula_lines(title: str, formula: Formula) -> list[str]:
    if len(formula) == 1 and len(str(formula[0])) < 80:
        return [f"{title}: ``{formula[0]}``"]
    return [f"{title}::", "", *(f"    {line}" for line in formula)]


def _describe_input(item: Input) -> str:
    kind = [literal(item.kind)] * (item.kind != "plain")
    default = [f"default={literal(item.default)}"] * (item.default is not None)
    broadcast = ["broadcast=False"] * (not item.broadcast)
    return f"_rt.Input({', '.join([literal(item.name), *kind, *default, *broadcast])})"


def _selector(params: Sequence[Param]) -> str:
    switches = [param.name for param in params if param.choices]
    return f"_KERNELS[{', '.join(switches)}]" if switches else "_KERNELS"


def _key(variant: Variant | UpdateVariant) -> str:
    choices = [literal(choice) for choice in variant.choices.values()]
    return choices[0] if len(choices) == 1 else pack(choices)


def _entries(programs: Mapping[str, Program]) -> list[str]:
    return [
        f"{kind}=_rt.Entry({literal(program.name)}, passes={len(program.schedule.passes)}, "
        f"keeps={len(program.schedule.kept)}, cost={program.schedule.cost}, "
        f"terms={program.schedule.terms}, unread={program.unread})"
        for kind, program in programs.items()
    ]


def _extras(variant: Variant) -> list[str]:
    return [f"statistics={len(variant.statistics)}"] * bool(variant.statistics)


def _gradient_functions(variant: Variant, floats: Sequence[str]) -> tuple[list[str], list[python.Function]]:
    """The function that gives each gradient, and the functions. Equal gradients share one."""
    names: dict[Node, str] = {}
    for name, gradient in zip(floats, variant.gradients, strict=True):
        names.setdefault(gradient, f"_gradient{variant.suffix}_of_{name}")
    writer = python.GradientWriter(variant)
    for node, name in names.items():
        writer.gradient(name, node)
    return [names[gradient] for gradient in variant.gradients], writer.functions


def saved_for(analysis: Analysis, item: Input) -> list[int]:
    """The places of the gradients for whose sake a tape keeps this input."""
    counts = any("count" in variant.programs for variant in analysis.variants)
    return [
        place
        for place in range(len(analysis.float_inputs))
        if counts or any(item.name in variant.reads[place] for variant in analysis.variants)
    ]


def _saved(analysis: Analysis, item: Input) -> str:
    """What the tape keeps of an input: the array, if a needed gradient reads it, or else its shape."""
    readers = saved_for(analysis, item)
    if len(readers) == len(analysis.float_inputs):
        return item.name
    outline = f"_rt.like({item.name})"
    needed = " or ".join(f"_keys[{place}]" for place in readers)
    return f"{item.name} if {needed} else {outline}" if readers else outline


def _is_detached(analysis: Analysis) -> bool:
    """Whether the op cuts the gradient off. Zeros would turn an infinite slope beneath it into NaN."""
    results = (result for variant in analysis.variants for result in variant.results)
    return not (analysis.op.backward or analysis.op.loss) and all(r.op == "stop_gradient" for r in results)


def forwarded(analysis: Analysis) -> list[str]:
    """The places of the gradients that are the incoming gradient itself."""
    if analysis.op.outputs or analysis.op.loss or analysis.axis:
        return []
    places = range(len(analysis.float_inputs))
    return [str(place) for place in places if all(v.gradients[place].op == "grad" for v in analysis.variants)]
