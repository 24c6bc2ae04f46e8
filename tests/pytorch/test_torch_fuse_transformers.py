"""`fuse` on every activation and norm class of `transformers`: each is right or refused."""

import copy
import importlib
import inspect
import itertools
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from fuse_checks import agree, fuse, normal, torch

from opkiln_tool.fuse import callables

transformers = pytest.importorskip("transformers")

NAME = r"(?!\w*Encoder)\w*(?:Norm|Activation|[GR][Ee]LU|SiLU|Snake|GRN)(?:\d[dDP]|Gated|Beta|Zero|PerHead)?"
WIDTH = 8
SHAPES = [(2, 3, WIDTH), (2, WIDTH, WIDTH), (2, WIDTH, WIDTH, WIDTH), (2, WIDTH)]

OTHER_ARGUMENTS = [
    {"hidden_size": (WIDTH, WIDTH)},
    {"num_groups": 2, "num_channels": WIDTH},
    {"num_channels": WIDTH, "feature_dims": (WIDTH,)},
    {"normalized_shape": WIDTH},
    {"in_features": WIDTH},
]


class Config(SimpleNamespace):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return value_for(name)


def value_for(name):
    if "config" in name:
        return Config()
    if name.endswith("_act"):
        return "gelu"
    return 1e-3 if "eps" in name else 2 if "group" in name else 0.0 if "dropout" in name else WIDTH


def classes():
    """The modules of that name that `transformers` defines, and those of its table of activations."""
    from transformers.activations import ACT2CLS

    found = [entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()]
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        if names := re.findall(rf"(?m)^class ({NAME})\(", path.read_text()):
            try:
                module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            except ImportError:  # it needs another library
                continue
            found += [getattr(module, name) for name in names]
    return [cls for cls in dict.fromkeys(found) if isinstance(cls, type) and issubclass(cls, torch.nn.Module)]


def required(function):
    parameters = [*inspect.signature(function).parameters.values()][1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]


def instance_and_inputs(cls):
    """None unless it builds from a width alone, and runs on tensors of that width."""
    guesses = [{name: value_for(name) for name in required(cls.__init__)}, *OTHER_ARGUMENTS]
    for arguments in guesses:
        for shape, dtype in itertools.product(SHAPES, [torch.float64, torch.float32]):
            try:
                module = cls(**arguments).to(dtype).eval()
                for tensor in (*module.parameters(), *module.buffers()):
                    if tensor.is_floating_point():
                        tensor.data.uniform_(0.5, 1.5)
                names = required(cls.forward) + ["gate"] * (
                    "gate" in inspect.signature(cls.forward).parameters
                )
                inputs = [normal(*shape, dtype=dtype) for _ in dict.fromkeys(names)]
                copy.deepcopy(module)(*inputs)
            except Exception:
                continue
            return module, inputs
    return None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_activation_and_norm_class(monkeypatch):
    monkeypatch.setattr(
        callables, "_name_of", lambda function: "layer"
    )  # so that equal classes share kernels
    torch.manual_seed(0)
    outcomes, wrong = Counter(), {}
    for cls in classes():
        if (found := instance_and_inputs(cls)) is None:
            outcomes["do not build"] += 1
            print("does not build:", cls.__name__)
            continue
        module, inputs = found
        try:
            # Most of them compute in float32, whatever they are given.
            agree(module, *inputs, fused=fuse(module), also=[*module.parameters()], rtol=1e-4, atol=1e-4)
            outcomes["fuse"] += 1
        except NotImplementedError as error:
            outcomes["are refused"] += 1
            print(cls.__name__, str(error).splitlines()[0])
        except Exception as error:
            wrong[cls.__name__] = error
    print(f"transformers {transformers.__version__}: {outcomes}")
    assert wrong == {}
    assert outcomes["fuse"] >= 0.85 * outcomes.total()
