"""A stand-in `cuda` device for a CPU-only build of torch, which computes real values.

Its tensors are plain tensors with the CUDA dispatch key, whose memory is the host's. Each operator
runs its CPU kernel on that memory, after the checks that CUDA makes. So autograd, CUDA's autocast
rules and every `device.type == "cuda"` branch are the real ones. It cannot be uninstalled.
"""

import ctypes
import os
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trainlib.core.hardware import import_bitsandbytes

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
CAPABILITY = tuple(map(int, os.environ.get("STAND_IN_CARD", "8.0").split(".")))
MEMORY = 40 * 10**9
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution")
ALSO_KERNELS = ("copy_", "convolution", "convolution_backward", "_grouped_mm")

card = SimpleNamespace(
    random=torch.Generator(),
    sync_debug_mode="default",
    graph=None,  # the one that is being recorded
    kernels=torch.library.Library("aten", "IMPL"),  # they stay registered while this lives
)

# The same memory, seen from either side

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def on_card(host):
    """DLPack carries the memory over, with its device field overwritten."""
    capsule = torch._C._to_dlpack(host.resolve_conj().resolve_neg())
    device_type = ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device_type.value = 2  # kDLCUDA
    return torch._C._from_dlpack(capsule)


def on_host(x):
    """Any argument of an operator, as the CPU kernel needs it."""
    if isinstance(x, torch.device):
        return CPU if x.type == "cuda" else x
    if not (isinstance(x, Tensor) and x.is_cuda):
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device=CPU)
    own = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CPU, own.nbytes())
    host = torch.empty(0, dtype=x.dtype, device=CPU)
    host.set_(memory, x.storage_offset(), x.shape, x.stride())
    return host.conj() if x.is_conj() else host


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


# What CUDA refuses, and what it waits for


def refuse_as_cuda_does(op, args, kwargs):
    name = op._opname
    if any(isinstance(x, torch.Generator) for x in tree_leaves((args, kwargs))):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({op})")
    if name in INDEXING:  # the indices may be on the CPU
        if args[0].is_cpu or (len(args) > 2 and args[2].is_cpu and args[2].ndim):
            raise RuntimeError(f"indices and values should be on the indexed device ({op})")
    elif name != "copy_":
        writes_to_cpu = op._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu
        if writes_to_cpu or any(x.is_cpu and x.ndim for x in tensors_in(args, kwargs)):
            raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
    if name in PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{name}_cuda not implemented for {args[0].dtype}")
    if name.startswith("_fft") and args[0].dtype == torch.bfloat16:
        raise RuntimeError("cuFFT: Unsupported dtype BFloat16")
    if name == "empty" and torch.Size(args[0]).numel() > MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory")


def waits(op, args, kwargs):
    """Whether the host would have to wait for the device."""
    if op._opname == "copy_":
        non_blocking = any(args[2:])
        return args[0].device != args[1].device and not non_blocking
    if op._opname in INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1]))
    has_unknown_shape = torch.Tag.dynamic_output_shape in op.tags and not kwargs.get("output_size")
    return has_unknown_shape or torch.Tag.data_dependent_output in op.tags


def report_waiting(op):
    if card.graph is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing ({op})")
    message = f"called a synchronizing CUDA operation: {op}"
    if card.sync_debug_mode == "error":
        raise RuntimeError(message)
    if card.sync_debug_mode == "warn":
        *_, caller = (frame for frame in traceback.extract_stack() if frame.filename != __file__)
        warnings.warn_explicit(message, UserWarning, caller.filename, caller.lineno)


# Running an operator


@contextmanager
def own_randomness():
    """The card draws from a generator of its own."""
    kept = torch.get_rng_state()
    torch.set_rng_state(card.random.get_state())
    try:
        yield
    finally:
        card.random.set_state(torch.get_rng_state())
        torch.set_rng_state(kept)


def compute(op, args, kwargs):
    """The CPU kernel's result, on the card."""
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    inputs = list(zip(tensors_in(host_args, host_kwargs), tensors_in(args, kwargs), strict=True))

    def back_on_card(result):
        for host, given in inputs:
            if result is host and op._schema.is_mutable:
                return given if given.shape == host.shape else given.set_(on_card(host))
        is_borrowed = any(result.data_ptr() == host.data_ptr() for host, _ in inputs)
        return on_card(result.clone() if is_borrowed else result)

    # Python is handed the 2 of `x % 2` as a number, which the overload for tensors refuses.
    has_number = any(
        isinstance(value, int | float) and str(parameter.type) == "Tensor"
        for value, parameter in zip(args, op._schema.arguments, strict=False)
    )
    function = op.overloadpacket if has_number else op
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with own_randomness() if is_random else nullcontext(), torch._C._DisableAutocast():
        return tree_map_only(Tensor, back_on_card, function(*host_args, **host_kwargs))


def kernel(op, *args, **kwargs):
    """What every operator runs on the card."""
    if op is aten.resize_.default:
        x, size = args[0], torch.Size(args[1])
        if (x.storage_offset() + size.numel()) * x.element_size() > x.untyped_storage().nbytes():
            x.set_(on_card(torch.empty(size, dtype=x.dtype, device=CPU)))
    if op.is_view or op._opname == "set_" or op is aten.resize_.default:
        return op.redispatch(CPU_KERNEL, *args, **kwargs)  # only sizes and strides change
    refuse_as_cuda_does(op, args, kwargs)
    if waits(op, args, kwargs):
        report_waiting(op)
    if card.graph is None or op._opname.startswith("empty"):
        return compute(op, args, kwargs)
    return card.graph.record(op, args, kwargs)


# CUDA graphs


def frozen(x):
    """What a graph keeps of a tensor: its memory if it is on the card, and otherwise its value."""
    return (
        aten.as_strided.default.redispatch(CPU_KERNEL, x, x.shape, x.stride())
        if x.is_cuda
        else x.clone()
    )


class Graph:
    """Replays the same operators on the same memory, and runs none of the Python around them."""

    def __init__(self):
        self.calls = []
        self.overwritten = []

    def record(self, op, args, kwargs):
        if op._schema.is_mutable or "batch_norm" in op._opname:  # whose schema does not say so
            memory = [on_host(x) for x in tensors_in(args, kwargs) if x.is_cuda]
            self.overwritten += [(x, x.clone()) for x in memory if 0 not in x.stride()]
        result = compute(op, args, kwargs)
        self.calls.append((op, *tree_map_only(Tensor, frozen, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            again = compute(op, args, kwargs)
            for old, new in zip(tensors_in(result), tensors_in(again), strict=True):
                on_host(old).copy_(on_host(new))


@contextmanager
def capturing(graph, pool=None, stream=None):
    """A real capture computes nothing, so what this one computes is undone."""
    card.graph = graph
    random = card.random.get_state()
    try:
        yield
    finally:
        card.graph = None
        card.random.set_state(random)
        for live, before in reversed(graph.overwritten):
            live.copy_(before)


# What torch.cuda answers


class Stream(nullcontext):
    def wait_stream(self, other):
        """Everything has run already."""


def pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor


def copied(storage, device=None, plain=torch.UntypedStorage.clone):
    """A copy of a bare storage, for `copy.deepcopy` and `torch.load`."""
    device = device or storage.device
    if device.type != "cuda":
        return plain(storage)
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.to(device, copy=True).untyped_storage()


def restored(storage, location):
    return copied(storage, torch.device("cuda")) if location.startswith("cuda") else None


def always(answer):
    return lambda *args, **kwargs: answer


def cuda_functions():
    major, minor = CAPABILITY
    about = SimpleNamespace(name="stand-in", major=major, minor=minor, total_memory=MEMORY)
    return {
        "is_available": always(True),
        "is_bf16_supported": always(True),  # as on a T4, which emulates it
        "device_count": always(1),
        "current_device": always(0),
        "_exchange_device": always(0),
        "_maybe_exchange_device": always(0),
        "get_device_properties": always(about),
        "get_device_capability": always(CAPABILITY),
        "get_device_name": always(about.name),
        "memory_allocated": always(0),
        "max_memory_allocated": always(0),
        "_lazy_init": always(None),
        "set_device": always(None),
        "synchronize": always(None),
        "empty_cache": always(None),
        "reset_peak_memory_stats": always(None),
        "Stream": Stream,
        "stream": always(Stream()),
        "current_stream": always(Stream()),
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": always(None),
        "is_current_stream_capturing": lambda: card.graph is not None,
        "set_sync_debug_mode": partial(setattr, card, "sync_debug_mode"),
        "manual_seed": card.random.manual_seed,
        "manual_seed_all": card.random.manual_seed,
        "get_rng_state": lambda device=None: card.random.get_state(),
        "set_rng_state": lambda state, device=None: card.random.set_state(state),
    }


def operators():
    """Those with a kernel of their own for each device. The rest are made of these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        is_basic = has_kernel(full_name, "CPU") or name in ALSO_KERNELS
        if space == "aten" and is_basic and not has_kernel(full_name, "CompositeImplicitAutograd"):
            yield getattr(getattr(aten, name), overload or "default")


def install():
    for op in operators():
        card.kernels.impl(op, partial(kernel, op), "CUDA")
    import_bitsandbytes()  # while there is no card, so that it keeps to its kernels in plain torch
    for name, function in cuda_functions().items():
        setattr(torch.cuda, name, function)
    torch.accelerator.synchronize = torch.cuda.synchronize
    Tensor.pin_memory = pin_memory
    torch.UntypedStorage.clone = copied
    torch.serialization.register_package(0, always(None), restored)
    torch.autograd.set_multithreading_enabled(False)
