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
from torch.utils._pytree import tree_map_only

from trainlib.core.hardware import import_bitsandbytes

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
RESIZE = aten.resize_.default
DLPACK_CPU, DLPACK_CUDA = 1, 2
SEQUENCES, NUMBERS = (list, tuple), (int, float)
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


def seen_from(device_type, tensor):
    """DLPack carries the memory over, with its device field overwritten."""
    capsule = torch._C._to_dlpack(tensor)
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = device_type
    return torch._C._from_dlpack(capsule)


def on_card(host):
    return seen_from(DLPACK_CUDA, host.resolve_conj().resolve_neg())


def on_host(x):
    if not x.is_cuda:
        return x
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device=CPU)
    return seen_from(DLPACK_CPU, x).conj() if x.is_conj() else seen_from(DLPACK_CPU, x)


def tensors_in(values):
    """Those among an operator's arguments or results, which may be in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, SEQUENCES):
            found += tensors_in(value)
    return found


def converted(value, convert):
    """An argument or a result, with `convert` applied to its tensors."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, SEQUENCES):
        items = [converted(item, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return CPU if isinstance(value, torch.device) and value.type == "cuda" else value


class Operator:
    """What the schema of an operator says. Reading it at each call would take most of the time."""

    def __init__(self, op):
        self.op = op
        self.name = op._opname
        self.is_mutable = op._schema.is_mutable
        self.is_view = op.is_view or self.name == "set_"
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.has_unknown_shape = torch.Tag.dynamic_output_shape in op.tags
        self.reads_values = torch.Tag.data_dependent_output in op.tags
        types = [str(parameter.type) for parameter in op._schema.arguments]
        self.tensor_places = [place for place, name in enumerate(types) if name == "Tensor"]
        self.takes_generator = any("Generator" in name for name in types)


# What CUDA refuses, and what it waits for


def refuse_as_cuda_does(operator, args, kwargs):
    op, name, values = operator.op, operator.name, (*args, *kwargs.values())
    if operator.takes_generator and any(isinstance(x, torch.Generator) for x in values):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({op})")
    if name in INDEXING:  # the indices may be on the CPU
        if args[0].is_cpu or (len(args) > 2 and args[2].is_cpu and args[2].ndim):
            raise RuntimeError(f"indices and values should be on the indexed device ({op})")
    elif name != "copy_":
        writes_to_cpu = operator.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu
        if writes_to_cpu or any(x.is_cpu and x.ndim for x in tensors_in(values)):
            raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
    if name in PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{name}_cuda not implemented for {args[0].dtype}")
    if name.startswith("_fft") and args[0].dtype == torch.bfloat16:
        raise RuntimeError("cuFFT: Unsupported dtype BFloat16")
    if name == "empty" and torch.Size(args[0]).numel() > MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory")


def waits(operator, args, kwargs):
    """Whether the host would have to wait for the device."""
    if operator.name == "copy_":
        non_blocking = any(args[2:])
        return args[0].device != args[1].device and not non_blocking
    if operator.name in INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1]))
    return operator.reads_values or (operator.has_unknown_shape and not kwargs.get("output_size"))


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


def compute(operator, args, kwargs):
    """The CPU kernel's result, on the card."""
    inputs = []

    def lent(given):
        inputs.append((on_host(given), given))
        return inputs[-1][0]

    def back_on_card(result):
        if operator.is_mutable:
            for host, given in inputs:
                if result is host:
                    return given if given.shape == host.shape else given.set_(on_card(host))
        is_borrowed = result.data_ptr() in [host.data_ptr() for host, _ in inputs]
        return on_card(result.clone() if is_borrowed else result)

    host_args = [converted(value, lent) for value in args]
    host_kwargs = {name: converted(value, lent) for name, value in kwargs.items()}
    function = operator.op
    for place in operator.tensor_places:
        # Python is handed the 2 of `x % 2` as a number, which the overload for tensors refuses.
        if place < len(args) and isinstance(args[place], NUMBERS):
            function = operator.op.overloadpacket
    with own_randomness() if operator.is_random else nullcontext(), torch._C._DisableAutocast():
        return converted(function(*host_args, **host_kwargs), back_on_card)


def kernel(operator, *args, **kwargs):
    """What every operator runs on the card."""
    resizes = operator.op is RESIZE
    if resizes:
        x, size = args[0], torch.Size(args[1])
        if (x.storage_offset() + size.numel()) * x.element_size() > x.untyped_storage().nbytes():
            x.set_(on_card(torch.empty(size, dtype=x.dtype, device=CPU)))
    if operator.is_view or resizes:  # only sizes and strides change
        return operator.op.redispatch(CPU_KERNEL, *args, **kwargs)
    refuse_as_cuda_does(operator, args, kwargs)
    if waits(operator, args, kwargs):
        report_waiting(operator.op)
    if card.graph is None or operator.name.startswith("empty"):
        return compute(operator, args, kwargs)
    return card.graph.record(operator, args, kwargs)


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

    def record(self, operator, args, kwargs):
        if operator.is_mutable or "batch_norm" in operator.name:  # whose schema does not say so
            memory = [on_host(x) for x in tensors_in([*args, *kwargs.values()]) if x.is_cuda]
            self.overwritten += [(x, x.clone()) for x in memory if 0 not in x.stride()]
        result = compute(operator, args, kwargs)
        self.calls.append((operator, *tree_map_only(Tensor, frozen, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            again = compute(operator, args, kwargs)
            for old, new in zip(tensors_in([result]), tensors_in([again]), strict=True):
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

    def synchronize(self):
        """So there is nothing to wait for."""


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
    about = SimpleNamespace(
        name="stand-in",
        major=major,
        minor=minor,
        total_memory=MEMORY,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
    )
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
        card.kernels.impl(op, partial(kernel, Operator(op)), "CUDA")
    import_bitsandbytes()  # while there is no card, so that it keeps to its kernels in plain torch
    for name, function in cuda_functions().items():
        setattr(torch.cuda, name, function)
    torch.accelerator.synchronize = torch.cuda.synchronize
    Tensor.pin_memory = pin_memory
    torch.UntypedStorage.clone = copied
    torch.serialization.register_package(0, always(None), restored)
    torch.autograd.set_multithreading_enabled(False)
