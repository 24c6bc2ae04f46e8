"""The ops and shapes that gpu.py can be asked for."""

from typing import NamedTuple

OPS = (
    *(
        "relu",
        "sigmoid",
        "tanh",
        "silu",
        "mish",
        "softplus",
        "gelu",
        "gelu_tanh",
        "leaky_relu",
        "elu",
        "celu",
    ),
    *("selu", "log_sigmoid", "softsign", "hardswish", "hardsigmoid", "relu6", "prelu", "swiglu", "geglu"),
    *("softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "add_rms_norm", "cross_entropy"),
    *("rope", "rope_interleaved", "packed_glu", "dropout", "group_norm"),
    *("linear_recurrence", "causal_conv", "selective_scan", "mamba2_scan", "gated_delta_rule"),
    "AdamW",
)


class Task(NamedTuple):
    """For AdamW, the matrix is shared out among `tensors` params."""

    op: str
    rows: int
    width: int
    dtype: str
    tensors: int = 1

    def __str__(self) -> str:
        parts = f" in {self.tensors} tensors" if self.tensors > 1 else ""
        return f"{self.dtype} {self.rows} x {self.width}{parts}"

    def shrunk(self) -> "Task":
        return self._replace(rows=6, width=self.width // 32 + 8, tensors=min(self.tensors, 3))


def quick_tasks(half: str) -> list[Task]:
    """The shapes of a language model's training step, in a 16-bit dtype."""
    norms, losses = ("layer_norm", "rms_norm", "add_rms_norm"), ((4096, 50257), (4096, 128256), (8, 128256))
    return [
        *(Task(op, 16384, 4096, half) for op in ("gelu", "swiglu", "packed_glu", "rope", "dropout")),
        Task("group_norm", 512, 128 * 32 * 32, half),
        *(Task(op, 16384, width, half) for op in norms for width in (768, 4096, 8192)),
        *(Task("softmax", 4096, width, half) for width in (128, 4096, 131072)),
        *(Task("cross_entropy", rows, width, half) for rows, width in losses),
        *(Task(op, 4096, 6144, half) for op in ("linear_recurrence", "causal_conv")),
        *(Task(op, 4096, 1536, half) for op in ("selective_scan", "mamba2_scan", "gated_delta_rule")),
        Task("AdamW", 300 * 512, 768, "float32", tensors=300),
    ]
