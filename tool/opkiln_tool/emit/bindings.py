"""An op's Python module: its functions, its `record_` function, and its description for the runtime."""

from collections.abc import Iterator, Sequence

from ..graph.analysis import Analysis
from ..schema.model import Formula, Input, Op, Param
from .description import describe_op
from .signature import Signature, Words
from .text import call, docstring, lines, literal, pack, render


def emit(analysis: Analysis, header: list[str]) -> dict[str, str]:
    op, signature = analysis.declared, Signature(analysis)
    words, mixed = signature.words, ["Mixed"] if signature.has_mixed else []
    imports = [
        "import opkiln_runtime as _rt",
        f"from opkiln._tensor import {words.imported('ArrayT', *mixed, 'Tensor')}",
        "",
        f"from .._steps import {op.name} as _steps",
    ]
    names = [item.name for item in op.inputs]
    firsts = ['*_SPEC.each_state("state", state)'] * bool(op.state)
    operands = [*names, *firsts, *[f'*_rt.seed_operands("{op.name}", seed)'] * analysis.is_random]
    if op.loss and not (analysis.counts or analysis.linear):
        operands.append("None")  # for its count, which is then the number of its results
    grads = f"*_SPEC.check_grads({op.grad_name})" if op.outputs else op.grad_name
    if op.state:
        grads = f'*_SPEC.each_result("{op.grad_name}", {op.grad_name}), '
        grads += '*_SPEC.each_state("grad_state", grad_state)'
    options = "".join(f", {option.by_keyword}" for option in (*signature.options, *signature.direction))
    options += f", sizes={pack(analysis.size_params)}" if analysis.size_params else ""
    limits = [f"_check_{param.name}({param.name})" for param in op.params if param.limit]
    facts = {"forwarded": analysis.forwarded or None, "is_detached": analysis.is_detached or None}
    text = render(
        "recurrence.py" if op.state else "op.py",
        header=header,
        name=op.name,
        sig=signature,
        doc=docstring(4, op.doc or f"The op ``{op.name}``.", *formula_paragraphs(op)),
        backward_doc=_backward_doc(op, signature.floats),
        prepare=lines([*limits, *fill_bounds(op.inputs)]),
        choose_seed="seed = _rt.fresh_seed() if seed is None else seed" if analysis.is_random else "",
        inputs_have_tensor=_any_tensor(names, words),
        record_arguments=", ".join([*names, *(item.name for item in signature.keywords), "out"]),
        op="_TAPE" + choice_subscript(op.params),
        operands=pack(operands),
        backward_operands=pack([*operands, grads]),
        params=pack(param.name for param in op.params if not param.choices),
        options=options,
        wanted=", wanted=wanted" if len(signature.floats) > 1 else "",
        limits=limit_checks(op.name, op.params),
        description=describe_op(analysis, op),
        on_tape=call("_rt.on_tape", words["Tensor"], "_OP", **facts),
        imports=words.preamble("E741, E743", imports),
    )
    return {f"_ops/{op.name}.py": text}


def _any_tensor(names: Sequence[str], words: Words) -> str:
    """For one or two names, `isinstance` saves a call on every op."""
    if len(names) > 2 or len("".join(names)) >= 40 or words.hides("isinstance"):
        return f"_rt.any_tensor({', '.join(names)})"
    return " or ".join(f"isinstance({name}, {words['Tensor']})" for name in names)


def _backward_doc(op: Op, floats: Sequence[str]) -> str:
    summary = f"``{op.name}`` in {', '.join(floats)}, given the gradient of its result."
    states = "With ``state``, the gradient of each first state follows. ``grad_state`` is that of the last."
    if len(floats) == 1:
        return docstring(4, f"The gradient of {summary}", states if op.state else "")
    return docstring(
        4,
        f"The gradients of {summary}",
        "One that is not ``wanted`` is None and is not computed. So is that of an absent input, a number or "
        "an integer array.",
        states if op.state else "",
    )


def formula_paragraphs(op: Op) -> list[str | list[str]]:
    """For a docstring: the formula, and the axes of each array."""
    arrays = [*(item.name for item in op.inputs), *(state.name for state in op.state), *op.result_names]
    axes = "; ".join(f"{name} ({', '.join(op.axes_of(name))})" for name in arrays)
    title = (
        f"One step, with the state {', '.join(state.name for state in op.state)}" if op.state else "Formula"
    )
    return [formula_lines(title, op.formula), f"Last axes: {axes}." if op.axes else ""]


def formula_lines(title: str, formula: Formula) -> list[str]:
    if len(formula) == 1 and len(str(formula[0])) < 80:
        return [f"{title}: ``{formula[0]}``"]
    return [f"{title}::", "", *(f"    {line}" for line in formula)]


def limit_checks(owner: str, params: Sequence[Param]) -> Iterator[str]:
    for name, limit in ((param.name, str(param.limit)) for param in params if param.limit):
        yield f'_check_{name} = _rt.limit("{owner}", "{name}", {literal(limit)}, lambda {name}: {limit})'


def fill_bounds(inputs: Sequence[Input]) -> list[str]:
    return [
        f"{x.name} = {literal(x.default)} if {x.name} is None else {x.name}" for x in inputs if x.is_bound
    ]


def choice_subscript(params: Sequence[Param]) -> str:
    switches = [param.name for param in params if param.choices]
    return f"[{', '.join(switches)}]" if switches else ""
