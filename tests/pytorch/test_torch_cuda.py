"""The CUDA side of the bridge: on the stand-in with tensors that only act the part, and on a real GPU."""

import gc
import importlib
import math
from types import SimpleNamespace

import numpy as np
import pytest
from torch_cases import KINDS, as_tuple, cases, close, floats, torch

import opkiln as ok
from opkiln_runtime.torch import private, updates
from opkiln_runtime.torch.launch import TensorLauncher
from opkiln_runtime.torch.layout import to_numpy, to_torch

pytestmark = pytest.mark.cuda

F, ot = torch.nn.functional, ok.torch


class CudaTensor:
    """What the launcher reads of a tensor, over a CuPy array."""

    layout, is_nested, is_cuda = torch.strided, False, True

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, torch.Size(array.shape), to_torch(array.dtype)
        self.device = torch.device("cuda", array.device.id)
        self.itemsize, self.nbytes = array.itemsize, array.nbytes

    def get_device(self):
        return self.device.index

    def numel(self):
        return self.array.size

    def is_contiguous(self):
        return self.array.flags.c_contiguous

    def stride(self):
        return tuple(stride // self.array.itemsize for stride in self.array.strides)

    def is_neg(self):
        return False

    def _is_zerotensor(self):
        return False

    def storage_offset(self):
        return (self.array.data.ptr - self.array.data.mem.ptr) // self.array.itemsize

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: self.array.data.mem.size, data_ptr=self.data_ptr)

    def data_ptr(self):
        return self.array.data.ptr

    def cpu(self):
        return torch.from_numpy(self.array.get().astype(np.float64)).to(self.dtype)


def op_of(name):
    return importlib.import_module(f"opkiln._ops.{name}")._OP


def launch(op, operands, params=(), **options):
    return op.runner(TensorLauncher).run(tuple(operands), params, None, **options)


@pytest.fixture
def gpu(stand_in, monkeypatch):
    """PyTorch's allocator and current streams, on the stand-in's two devices."""
    import cupy

    streams, allocated = {}, []
    for number in range(2):
        with cupy.cuda.Device(number):
            streams[number] = cupy.cuda.Stream(non_blocking=True)

    def empty_strided(shape, strides, dtype, device):
        with cupy.cuda.Device(device.index):
            memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
            array = cupy.ndarray(shape, to_numpy(dtype), memory, [step * dtype.itemsize for step in strides])
        allocated.append(CudaTensor(array))
        return allocated[-1]

    def put(tensor, number=0):
        with cupy.cuda.Device(number):
            return cupy.asarray(tensor.detach().double().numpy().astype(to_numpy(tensor.dtype)))

    def forget():  # a plan keeps the allocator that it was made with
        for launcher in gc.get_objects():
            if type(launcher) is TensorLauncher:
                launcher.plans.clear()

    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(private, "raw_stream", lambda number: streams[number].ptr)
    torch.manual_seed(0)
    yield SimpleNamespace(put=put, streams=streams, allocated=allocated, cupy=cupy)
    forget()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("number", [0, 1])
def test_a_strided_view_is_read_in_place_on_its_device_and_pytorchs_stream(stand_in, gpu, dtype, number):
    x = torch.randn(6, 40).to(dtype)
    view = CudaTensor(gpu.put(x, number)[1:, 3::2].T)
    for _ in range(2):  # planned, then repeated
        with stand_in.record() as record:
            y = launch(op_of("silu"), [view])
        assert [(launch.device, launch.stream) for launch in record.launches] == [
            (number, gpu.streams[number].ptr)
        ]
        assert record.syncs == []
        assert y is gpu.allocated[-1] and y.device == view.device
        close(y.cpu(), F.silu(x[1:, 3::2].T))
    assert gpu.cupy.cuda.Device().id == 0 and gpu.cupy.cuda.get_current_stream().ptr == 0


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_launches_follow_pytorchs_stream_as_it_changes(stand_in, gpu):
    x, forward = CudaTensor(gpu.put(torch.ones(5))), op_of("silu")
    streams = [gpu.streams[0], gpu.cupy.cuda.Stream(), gpu.cupy.cuda.Stream.null] * 2
    with stand_in.record() as record:
        for stream in streams:
            gpu.streams[0] = stream
            launch(forward, [x])
    assert [launch.stream for launch in record.launches] == [stream.ptr for stream in streams]


def test_a_backward_takes_its_temporaries_from_pytorch(stand_in, gpu):
    x, weight = torch.randn(70, 33, requires_grad=True), torch.randn(33, requires_grad=True)
    grad, operator = torch.randn(70, 33), op_of("layer_norm").saving
    inputs, incoming = [CudaTensor(gpu.put(x)), CudaTensor(gpu.put(weight)), None], CudaTensor(gpu.put(grad))

    with stand_in.record() as record:
        y, *statistics = launch(operator, inputs, (1e-5,))
        grads = launch(
            operator.backward, [*inputs, incoming, *statistics], (1e-5,), wanted=(True, True, False)
        )
    assert {launch.stream for launch in record.launches} == {gpu.streams[0].ptr} and record.syncs == []
    assert gpu.allocated[-1].dtype is torch.uint8
    expected = F.layer_norm(x, [33], weight)
    close(y.cpu(), expected)
    close((grads[0].cpu(), grads[1].cpu()), torch.autograd.grad(expected, (x, weight), grad))


def test_a_loss_counts_its_targets_without_waiting_for_the_device(stand_in, gpu):
    logits, target = torch.randn(4, 9), torch.tensor([8, -100, 0, 3])
    inputs = [CudaTensor(gpu.put(logits)), CudaTensor(gpu.put(target))]
    with stand_in.record() as record:
        loss = launch(op_of("cross_entropy"), inputs, (-100.0, 0.0), reduction="mean")
    assert record.syncs == []
    close(loss.cpu(), F.cross_entropy(logits, target))


def test_an_empty_tensor_launches_nothing(stand_in, gpu):
    x = CudaTensor(gpu.put(torch.ones(0, 3)))
    with stand_in.record() as record:
        y = launch(op_of("silu"), [x])
    assert y.shape == (0, 3) and record.launches == []


def test_an_update_writes_the_param_and_its_state_in_place(gpu):
    rule = ot.optim.SGD._rule
    prepared = rule.prepare({**rule.implied, "lr": 0.5, "momentum": 0.25, "weight_decay": 0})
    param, grad, velocity = (CudaTensor(gpu.put(torch.full((5,), value), 1)) for value in (1.0, 2.0, 4.0))
    call = (param, grad, velocity, *[None] * 5), prepared.scalars(1), (param, velocity, None)
    batcher = updates.TensorStep.batcher(prepared.update.kernel)
    batcher.plan([call])()
    assert (param.cpu().tolist(), velocity.cpu().tolist(), gpu.allocated) == ([-0.5] * 5, [3.0] * 5, [])


def test_tensors_on_two_devices_are_refused(gpu):
    inputs = [CudaTensor(gpu.put(torch.ones(3), number)) for number in range(2)]
    with pytest.raises(ValueError, match="add: y must be on cuda:0, as x is, got a tensor on cuda:1"):
        launch(op_of("add"), inputs)


real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@real_gpu
@cases(*KINDS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_gives_the_cpus_values_and_gradients(case, compiled):
    torch.compiler.reset()
    found = []
    for device in ("cpu", f"cuda:{torch.cuda.device_count() - 1}"):
        inputs = case.inputs(shape=(37, 130), device=device)
        run = torch.compile(case.total, fullgraph=True) if compiled and device != "cpu" else case.total
        total = run(*inputs)
        found.append((*as_tuple(case.function(*inputs)), *torch.autograd.grad(total, floats(inputs))))
    close(*found, check_device=False)


@real_gpu
def test_a_gpu_runs_the_op_in_order_on_a_side_stream():
    x = torch.zeros(1024, 512, device="cuda", dtype=torch.bfloat16).T
    ot.silu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on any other stream the op would see the zeros
        x.fill_(2)
        y = ot.silu(x)
    torch.cuda.synchronize()
    close(y, F.silu(x))


@real_gpu
def test_a_gpu_replays_the_op_in_a_cuda_graph():
    x, target = torch.randn(64, 100, device="cuda"), torch.arange(64, device="cuda")
    ot.cross_entropy(x, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = ot.cross_entropy(x, target)
    x.mul_(3)
    graph.replay()
    close(loss, F.cross_entropy(x, target))


@real_gpu
def test_a_gpu_under_autocast_has_pytorchs_dtypes():
    x = torch.randn(4, 8, device="cuda", dtype=torch.float16)
    with torch.autocast("cuda"):
        close((ot.silu(x), ot.softmax(x), ot.layer_norm(x)), (F.silu(x), x.softmax(1), F.layer_norm(x, [8])))


@real_gpu
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "rsqrt", "softplus", "tanh", "sigmoid"])
def test_a_gpu_under_autocast_follows_the_namesakes_rule(name):
    x = torch.tensor([0.5, 12], device="cuda", dtype=torch.float16)
    with torch.autocast("cuda"):
        close(getattr(ot, name)(x), getattr(F if name == "softplus" else torch, name)(x))


@real_gpu
def test_a_gpu_takes_pytorchs_optimiser_step():
    weights = []
    for module in (ot.optim, torch.optim):
        weights.append(torch.nn.Parameter(torch.linspace(-1, 1, 1000, device="cuda")))
        weights[-1].sin().sum().backward()
        module.AdamW(weights[-1:], 0.1).step()
    close(*weights)


@real_gpu
def test_a_gpu_clips_many_half_params_and_keeps_their_master_weights():
    halves = [torch.ones(size, dtype=torch.bfloat16, device="cuda") for size in (1, 70_000, *[5] * 60)]
    singles = [half.float() for half in halves]
    ours = ot.optim.SGD(halves, 0.1, momentum=0.9, master_weights=True, max_grad_norm=1.0)
    theirs = torch.optim.SGD(singles, 0.1, momentum=0.9)
    for _ in range(3):
        for half, single in zip(halves, singles, strict=True):
            half.grad = torch.randn_like(half)
            single.grad = half.grad.float()
        torch.nn.utils.clip_grad_norm_(singles, 1.0)
        theirs.step()
        ours.step()
    torch.testing.assert_close([ours.state[half]["master_weights"] for half in halves], singles)
