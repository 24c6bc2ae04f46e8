"""No causal family of `transformers` gets a wrong loss or gradient, and most get everything fused."""

import re

import pytest
from language_models import assert_same_step, calls_of, step, tiny_config, tiny_model, transformers
from torch_cases import torch

import opkiln as ok

MOST_PARAMS = 20_000_000
RECURRENCES = "selective_scan", "mamba2_scan", "gated_delta_rule", "wkv", "rg_lru", "mlstm_scan"


def stock_step(family):
    """None unless a tiny model of the family builds and trains without `patch`."""
    try:
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(tiny_config(family))
        if sum(param.numel() for param in outline.parameters()) > MOST_PARAMS:
            return None
        output, gradients = step(tiny_model(family))
    except Exception:
        return None
    return (output, gradients) if all(g.isfinite().all() for g in gradients.values()) else None


def gradient_error(gradients, exact):
    return sum((gradients[name] - gradient).square().sum() for name, gradient in exact.items()).sqrt()


def check(family, found, stock):
    """Where a model magnifies rounding, ours may be twice as far as stock from the model in float64."""
    try:
        assert_same_step(found, stock, tolerance=1e-3)
    except AssertionError:
        assert_same_step(found, stock, tolerance=2e-2)
        exact = step(tiny_model(family).double())[1]
        assert gradient_error(found[1], exact) <= 2 * gradient_error(stock[1], exact)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_causal_family():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    built, fused, recurrent, convolving, wrong = [], [], [], [], {}
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if (stock := stock_step(family)) is None:
            continue
        built.append(family)
        patched = tiny_model(family)
        ok.torch.patch(patched, fuse_head=True)
        try:
            found = step(patched)
            check(family, found, stock)
        except Exception as error:
            wrong[family] = error
            continue
        left = ok.torch.patch_report(patched).partition("\nleft")[2]
        if calls_of(patched, "linear_cross_entropy") and not re.search(r"Norm(?!ed)\w*\)", left):
            fused.append(family)
        if any(calls_of(patched, op) for op in RECURRENCES):
            recurrent.append(family)
        if calls_of(patched, "causal_conv"):
            convolving.append(family)
        print(family, ok.torch.patch_report(patched), sep="\n")
    print(f"transformers {transformers.__version__}: {len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)} families")
    print(f"{len(built)} build, {len(fused)} have every norm and their head fused")
    print("the others:", *sorted(set(built) - set(fused)))
    print(f"{len(recurrent)} have their recurrence fused:", *recurrent)
    print(f"{len(convolving)} have their convolution fused:", *convolving)
    assert wrong == {}
    assert len(recurrent) >= 20
    assert len(fused) >= 100
