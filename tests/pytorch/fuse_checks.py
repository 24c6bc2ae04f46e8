"""Compares a fused function with the function itself."""

import pytest

import opkiln

torch = pytest.importorskip("torch")
F, fuse = torch.nn.functional, opkiln.torch.fuse


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def tensors_in(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def agree(function, *args, fused=None, also=(), **tolerances):
    """In values, shapes, dtypes and contiguity, and in the gradients of the arguments and of `also`."""
    tolerances = {"equal_nan": True, **tolerances}
    ours, theirs = (fused or fuse(function))(*args), function(*args)
    torch.testing.assert_close(ours, theirs, **tolerances)
    pairs = [*zip(tensors_in(ours), tensors_in(theirs), strict=True)]
    assert all(our.is_contiguous() for our, their in pairs if their.is_contiguous())
    assert [our.requires_grad for our, _ in pairs] == [their.requires_grad for _, their in pairs]
    if not (pairs := [(our, their) for our, their in pairs if their.requires_grad]):
        return
    inputs = [tensor for tensor in tensors_in((args, also)) if tensor.requires_grad]
    grads = [torch.randn_like(their) for _, their in pairs]
    gradients = [
        torch.autograd.grad(side, inputs, grads, allow_unused=True) for side in zip(*pairs, strict=True)
    ]
    torch.testing.assert_close(*gradients, **tolerances)


def ops_of(function, *args):
    """The entries of the schema that it runs."""
    yaml = pytest.importorskip("yaml")
    return [*yaml.safe_load(fuse(function).schema(*args))["ops"].values()]
