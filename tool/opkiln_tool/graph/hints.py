"""What to say about a function that formulas lack. A hint is never a function with another meaning."""

import itertools
import re
from collections.abc import Collection

import numpy as np

from ..schema.problems import suggestion

_OTHER_NAMES = {
    "absolute": "abs",
    "fabs": "abs",
    "ln": "log",
    "lse": "logsumexp",
    "clamp": "clip",
    "expit": "sigmoid",
    "rint": "round",
    "amax": "max",
    "amin": "min",
    "sgn": "sign",
    "swish": "silu",
    "log_expit": "log_sigmoid",
    "detach": "stop_gradient",
    **dict.fromkeys(["take_along_axis", "take_along_dim"], "gather"),
    "remainder": "mod",
    "gammaln": "lgamma",
    "psi": "digamma",
    "chunk": "split",
    **dict.fromkeys(["cat", "concatenate", "hstack"], "concat"),
    **dict.fromkeys(["random", "uniform", "rand_like"], "rand"),
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_SPELLED_OUT = {
    "divide": "a / b",
    "exp10": "10 ** x",
    "hardtanh": "clip(x, -1, 1)",
    "isnan": "x != x",
    "log1m": "log1p(-x)",
    "logit": "log(x) - log1p(-x)",
    "multiply": "a * b",
    "negative": "-x",
    "power": "a ** b",
    "reciprocal": "1 / x",
    "softmin": "softmax(-x)",
    "sqr": "x * x",
    "square": "x * x",
    "subtract": "a - b",
    "trunc": "sign(x) * floor(abs(x))",
}
# The first state and the step of each function that is a recurrence.
_RUNNING = {
    "cumsum": ("total", "total + x"),
    "cumprod": ("{name: total, default: 1}", "total * x"),
    "cummax": ("{name: total, default: -inf}", "maximum(total, x)"),
    "cummin": ("{name: total, default: inf}", "minimum(total, x)"),
    "logcumsumexp": ("{name: total, default: -inf}", "logaddexp(total, x)"),
}
# Functions of scipy.special, PyTorch and textbooks. NumPy is asked for its own.
_ELSEWHERE = re.compile(
    r"""
    a?(cot|sec|csc)h? | (cos|sin|tan|cot)(dg|pi|m1) | agm | airye? | (log)?beta\w*
    | [ijky][01nv]e? | (spherical_|scaled_)?(modified_)?bessel\w* | eval_\w+ | \w+_polynomial_\w+ | ellip\w+
    | (r|tri|log|poly|mvl|multi|i)?gamma(c|ln|sgn|inc\w*)? | zetac? | binom | comb | factorial\w?
    | erf(i|cx|c?inv) | exp(1|i|n|rel) | \w+dtr\w* | dawsn | entr | rel_entr | kl_div | (pseudo_)?huber
    | xlog1py | (inv_)?boxcox\w* | lambertw | powm1 | sh?ich?i | spence | softmax2d | wofz | hyp\w+
    | topk | kthvalue | mode | (std|var)_mean | aminmax | (nan)?median
    | norm | normalize | renorm | (batch|group|instance|local_response)_norm | cosine_similarity | c?dist
    | glu | reglu | \wrelu | (hard|soft|tanh)shrink | threshold | gumbel_softmax | (alpha_)?dropout\w*
    | (l1|smooth_l1|nll|poisson_nll|gaussian_nll|ctc|\w*margin\w*|\w+_embedding)_loss | binary_cross_entropy
    | frac | lerp | addc(div|mul) | clamp_(min|max) | rsub | masked_fill | scatter\w* | index_select | one_hot
    | (add)?([bs]?mm|mv) | addr | conv\w+ | embedding | \w+_pool[123]d | randn?(_like)?
    | bernoulli | eq | ne | [lg][te]
    """,
    re.VERBOSE,
)


def missing_function(name: str, known: Collection[str]) -> str:
    """The message for a call of `name`, which is none of the `known` functions."""
    word = name.lower().rstrip("_")
    same = [other for other in known if _letters(other) == _letters(_OTHER_NAMES.get(word, word))]
    if same:
        return f'unknown function "{name}"; did you mean "{min(same)}"?'
    if word in _SPELLED_OUT:
        return f'unsupported function "{name}"; write {_SPELLED_OUT[word]}'
    if word in _RUNNING:
        state, step = _RUNNING[word]
        return f'unsupported function "{name}"; give the op state: [{state}], and write total = {step}'
    if _ELSEWHERE.fullmatch(word) or callable(vars(np).get(word)):
        return f'unsupported function "{name}"; compute it outside the op, or from the functions of formulas'
    near = [other for other in known if _is_typo(_letters(name), _letters(other))]
    return f'unknown function "{name}"{suggestion(word, near)}'


def _letters(name: str) -> str:
    return name.lower().replace("_", "")


def _is_typo(typed: str, meant: str) -> bool:
    """Whether one letter is wrong, extra, missing, or swapped with the next.

    Another initial or digit, as in `relu2`, is no typo.
    """
    if typed[:1] != meant[:1] or re.findall(r"\d", typed) != re.findall(r"\d", meant):
        return False
    at = next((k for k, (a, b) in enumerate(itertools.zip_longest(typed, meant)) if a != b), 0)
    a, b = typed[at:], meant[at:]
    return a[1:] in (b, b[1:]) or a == b[1:] or a[1::-1] + a[2:] == b
