"""What PyTorch does under names that an op or an optimiser may share with it.

These are fixed here, and not looked up in PyTorch, so that upgrading PyTorch changes no call.
"""

from enum import Enum, auto

from ..core.spec.kernel import Step

# Functions of `torch.nn.functional` that work along dims. Above rank 2 they may not default to the last.
ALONG_DIMS = frozenset(
    {"softmax", "log_softmax", "softmin", "gumbel_softmax", "glu", "normalize"}
    | {"layer_norm", "rms_norm", "group_norm", "batch_norm", "instance_norm", "local_response_norm"}
    | {"cosine_similarity", "pairwise_distance", "pdist", "cross_entropy", "nll_loss", "kl_div"}
    | {"cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"}
    | {"multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss"}
)

# Settings that change the maths of PyTorch's optimisers, and the optimisers in which each is on by default.
OPTIMIZER_SWITCHES: dict[str, tuple[str, ...]] = {
    "amsgrad": (),
    "betas": (),
    "dampening": (),
    "decoupled_weight_decay": ("AdamW",),
    "maximize": (),
    "nesterov": ("Muon",),
}

# What PyTorch's optimiser of that name needs in a param group to resume from it, beyond the schema's params.
OPTIMIZER_KEYS: dict[str, dict[str, object]] = {"SGD": {"dampening": 0}}


class Autocast(Enum):
    """The dtype of a result under autocast."""

    FLOAT32 = auto()
    LOWER = auto()  # the dtype that autocast was given


# From ATen/autocast_mode.h. None stands for a function that autocast leaves alone.
_CUDA_AUTOCAST: dict[str, Autocast | None] = {
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "log2", "log10", "softplus"], Autocast.FLOAT32),
    **dict.fromkeys(["pow", "reciprocal", "rsqrt", "erfinv"], Autocast.FLOAT32),
    **dict.fromkeys(["tan", "asin", "acos", "sinh", "cosh"], Autocast.FLOAT32),
    **dict.fromkeys(["mean", "max", "min"], None),
    "prelu": Autocast.LOWER,
}


def autocast_rules(step: Step) -> dict[str, Autocast]:
    """By device type. With no namesake, a loss is float32, and on CUDA so is an op along a dim.

    An op that takes parts of rows keeps its dtype, as slices and `cat` do.
    """
    op = step.op
    if step.multiplies_matrices:  # as `F.linear` does
        return dict.fromkeys(("cpu", "cuda"), Autocast.LOWER)
    if op.loss:
        return {"cpu": Autocast.FLOAT32, "cuda": Autocast.FLOAT32}
    rule = _CUDA_AUTOCAST.get(op.name, Autocast.FLOAT32 if op.axis and step.has_whole_rows else None)
    return {"cuda": rule} if rule else {}
