"""A second device, "sim", in host memory, for trying GPU code without a GPU.

    python tools/simulated_device.py [--no_values] train_dreambooth_lora.py FLAG...

It carries real values, refuses to mix its tensors with the CPU's, follows CUDA's autocast lists, and counts the bytes
that it holds, the bytes that cross, and the reads that would make a host wait. Under --no_values large tensors have a
size and no content, so a model of any size runs and only the counts mean something.

It is torch's PrivateUse1 back end, and each operator runs the CPU's kernel. So it knows nothing of CUDA's kernels,
workspaces, streams or speed, of NCCL, or of code that asks for "cuda" by name. `install` cannot be undone.
It has no allocator in C++, so `torch.load` onto it crashes the process: load to the CPU, and move the tensors.
"""

import mmap
import os
import re
import runpy
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from packaging.version import Version
from torch import Tensor

NAME = "sim"
SMALL = 2**14  # without values, storages up to this many bytes keep theirs: timesteps and sigmas steer control flow
CONTAINERS = (tuple, list, dict)
HALVES = (torch.float16, torch.bfloat16)
# A GPU does these in one kernel, and the CPU has none under that name.
WHOLE_KERNELS = {"aten::copy_", "aten::convolution", "aten::convolution_backward", "aten::native_group_norm"}
# A GPU sums these in fp32, where most CPUs are very slow in half precision.
SUMMED_IN_FP32 = re.compile(r"(add|b|badd|baddb)?mm|convolution(_backward)?|_scaled_dot_product.*")
WAITS_FOR_A_RESULT = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
TAKES_CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}
TAKES_CPU_SCALARS = ("fill_", "masked_fill", "index_fill", "where", "_foreach", "_fused")

internals: Any = torch._C
CPU_KERNEL = internals.DispatchKeySet(internals.DispatchKey.CPU)
AUTOCAST = internals.DispatchKeySet(internals.DispatchKey.AutocastPrivateUse1)
libraries: list[Any] = []  # a registration lasts as long as its library


@dataclass
class Meter:
    """What the device has seen. Sizes are in bytes."""

    held: int = 0
    peak: int = 0  # since it was last reset, as the trainer does before its loop
    highest: int = 0  # in the whole process
    copied_in: int = 0
    copied_out: int = 0
    valueless_on_host: int = 0  # the main memory that copies of valueless tensors would be taking now
    reads: Counter[str] = field(default_factory=Counter)  # by file and line
    capacity: float = 80 * 2**30  # lower it to run out of memory
    allowed: float = 1.0  # the share of that which the process has limited itself to
    pinned: int = 0  # main memory that is pinned now
    has_values: bool = True
    is_a_mac: bool = False  # then it offers what `torch.mps` does, and keeps attention's scores for the backward pass
    refusal: str = ""  # from a backward pass, which raises it at its end

    def reset(self) -> None:
        """Start counting afresh, from what is held now."""
        self.peak, self.copied_in, self.copied_out, self.reads = self.held, 0, 0, Counter()

    def allocate(self, size: int) -> None:
        if self.held + size > self.allowed * self.capacity:
            problem = f"{NAME} is out of memory: {self.held} bytes are held, {size} more wanted"
            if internals._current_graph_task_id() < 0:
                raise self.out_of_memory(problem)
            self.refusal = self.refusal or problem
        self.held += size
        if not self.refusal:
            self.peak, self.highest = max(self.peak, self.held), max(self.highest, self.held)

    def out_of_memory(self, problem: str) -> Exception:
        if self.is_a_mac:
            return RuntimeError(f"MPS backend out of memory ({problem})")
        return torch.OutOfMemoryError(problem)

    def free(self, size: int) -> None:
        self.held -= size

    def note_read(self) -> None:
        """Count a read against the nearest caller outside torch."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", __name__):
            frame = frame.f_back
        self.reads[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


METER = Meter()


@contextmanager
def without_values() -> Iterator[None]:
    """Large tensors made in this block have no content. What comes of them reads as zero, and passes `all`."""
    METER.has_values = False
    try:
        yield
    finally:
        METER.has_values = True


# Tensors: a storage on the device points at a host storage, its `host`, which is a meta one if it has no values.


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == NAME


def host_of(tensor: Tensor) -> Any:
    return getattr(tensor.untyped_storage(), "host", None)


def has_no_values(tensor: Tensor) -> bool:
    return (host := host_of(tensor)) is not None and host.device.type == "meta"


def meta_storage(size: int) -> Any:
    return torch.UntypedStorage(size, device="meta")


def point(tensor: Tensor, storage: Any, like: Tensor) -> Tensor:
    """Make a tensor look into a storage the way that `like` does."""
    layout = like.storage_offset(), like.shape, like.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)


def allocate(result: Tensor) -> Any:
    """A storage on the device for what a host kernel has made."""
    host = result.untyped_storage()
    size = host.nbytes()
    METER.allocate(size)
    is_large = size > SMALL and result.dtype not in (torch.int64, torch.int32, torch.bool)
    if result.is_meta or (is_large and not METER.has_values):
        host = meta_storage(size)
    storage = internals._construct_storage_from_data_pointer(host._cdata, torch.device(NAME, 0), size)
    storage.host = host
    weakref.finalize(storage, METER.free, size)
    return storage


def to_host(tensor: Tensor, on_meta: bool) -> Tensor:
    """The tensor as a host kernel can take it."""
    if on_meta:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    if (host := host_of(tensor)) is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    result = torch.empty(0, dtype=tensor.dtype, device="cpu")
    result.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj() or tensor.is_neg():  # a view may only be marked as conjugated, or as negated
        internals._set_conj(result, tensor.is_conj())
        internals._set_neg(result, tensor.is_neg())
    return result


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each leaf of an operator's arguments or results."""
    if not isinstance(value, CONTAINERS):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    items = [mapped(function, item) if isinstance(item, CONTAINERS) else function(item) for item in value]
    return items if isinstance(value, list) else tuple(items)


# Kernels


class Kernel:
    """An operator on the device: CUDA's checks, then the CPU's arithmetic."""

    def __init__(self, op: Any) -> None:
        self.op, self.name = op, op._schema.name.partition("::")[2]
        self.takes_cpu_scalars = torch.Tag.pointwise in op.tags or self.name.startswith(TAKES_CPU_SCALARS)
        self.sums_in_fp32 = SUMMED_IN_FP32.fullmatch(self.name) and not op._schema.is_mutable
        self.known_shapes: dict[str, Any] = {}

    def check(self, leaves: list[Any]) -> None:
        """Refuse what CUDA refuses."""
        for leaf in leaves[:1] if self.name in TAKES_CPU_INDICES else leaves:
            if isinstance(leaf, Tensor) and leaf.is_cpu and (leaf.ndim or not self.takes_cpu_scalars):
                raise RuntimeError(f"{self.op}: expected all tensors on the same device, but found {NAME}:0 and cpu")
            if isinstance(leaf, torch.Generator):
                raise RuntimeError(f"{self.op}: expected a generator of {NAME}, but found one of the cpu")

    def check_int8_product(self, left: Tensor, right: Tensor) -> None:
        """The CPU's and the meta kernel take any shape and layout. CUDA 13, and a T4, take only this one."""
        if len(left) <= 16:
            raise RuntimeError(f"{self.op}: the first matrix needs more than 16 rows, but has {len(left)}")
        if right.shape[0] % 8 or right.shape[1] % 8:
            raise RuntimeError(f"{self.op}: both widths must be multiples of 8, but are {tuple(right.shape)}")
        if not (left.is_contiguous() and right.T.is_contiguous()):
            raise RuntimeError(f"{self.op}: the first matrix must be stored by rows, and the second by columns")

    def compute(self, args: Any, kwargs: Any, dtypes: set[torch.dtype]) -> Any:
        """Run the host's kernel."""
        may_get_numbers = "bitwise" in self.name or self.name == "remainder"  # in the place of tensors
        op = self.op.overloadpacket if may_get_numbers else self.op
        if not (self.sums_in_fp32 and len(halves := dtypes.intersection(HALVES)) == 1):
            return op(*args, **kwargs)
        is_attention = "scaled_dot" in self.name  # whose log-sum-exp is fp32 in every precision
        if torch.float32 in dtypes and not is_attention:
            return op(*args, **kwargs)  # which refuses the mixture
        args, kwargs = mapped(lambda x: x.float() if isinstance(x, Tensor) else x, (args, kwargs))
        result, half = op(*args, **kwargs), halves.pop()
        return mapped(lambda x: x if x is None or (is_attention and x.ndim == 3) else x.to(half), result)

    def shapes(self, args: Any, kwargs: Any) -> Any:
        """The result for tensors without values. Working it out is slow, and a model's blocks repeat the question."""
        if self.name == "all" and len(args) == 1:  # "all finite": real values may not be, which runs with values test
            return torch.tensor(True, device="cpu")
        is_in_place = self.name in ("addmm_", "add_", "mul_")
        if (self.op._schema.is_mutable and not is_in_place) or self.name == "index":
            return self.compute(args, kwargs, set())
        key = repr(mapped(lambda x: (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x, (args, kwargs)))
        if key not in self.known_shapes:
            self.known_shapes[key] = self.compute(args, kwargs, set())
        return args[0] if is_in_place else self.known_shapes[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        for value in (*args, *kwargs.values()):
            leaves += value if isinstance(value, CONTAINERS) else [value]
        self.check(leaves)
        if self.name == "_int_mm":
            self.check_int8_product(*args[:2])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        on_meta = any(map(has_no_values, tensors))
        if self.name in WAITS_FOR_A_RESULT:
            METER.note_read()
            if on_meta and self.name == "_local_scalar_dense":
                return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        given: dict[int, tuple[Tensor, Tensor]] = {}  # the host's tensors and the device's, by the id of the first

        def lower(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return torch.device("meta" if on_meta else "cpu")
            if not is_on_device(leaf):
                return leaf
            # A mask's values set the shape of the result.
            is_mask = self.name == "index" and leaf.dtype == torch.bool and not has_no_values(leaf)
            host = to_host(leaf, on_meta and not is_mask)
            given[id(host)] = host, leaf
            return host

        def lift(result: Any) -> Any:
            if not isinstance(result, Tensor):
                return result
            if id(result) not in given:
                return point(internals._acc.create_empty_tensor((0,), result.dtype), allocate(result), result)
            written = given[id(result)][1]
            if written.shape != result.shape:  # an out= tensor that was resized
                point(written, allocate(result), result)
            elif on_meta:
                drop_values(written)
            return written

        with internals._AutoDispatchBelowADInplaceOrView():
            host_args = mapped(lower, args)
            host_kwargs = kwargs and mapped(lower, kwargs)
            if on_meta:
                return mapped(lift, self.shapes(host_args, host_kwargs))
            return mapped(lift, self.compute(host_args, host_kwargs, {tensor.dtype for tensor in tensors}))


def drop_values(tensor: Tensor) -> None:
    storage: Any = tensor.untyped_storage()
    storage.host = meta_storage(storage.nbytes())


def untouched_zeros(size: int) -> Any:
    """A host storage that is counted, but takes no memory until it is written to. An allocator may write at once."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    METER.valueless_on_host += size
    weakref.finalize(pages, lambda: setattr(METER, "valueless_on_host", METER.valueless_on_host - size))
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def clone_storage(original: Callable[[Any], Any], storage: Any) -> Any:
    """For `deepcopy`. torch's own would ask for an allocator, which the device lacks."""
    if storage.device.type != NAME:
        return original(storage)
    return allocate(torch.empty(0, dtype=torch.uint8, device=storage.host.device).set_(original(storage.host)))


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The one operator that may cross between the devices."""
    if not is_on_device(target):
        METER.note_read()
        METER.copied_out += source.nbytes
    elif not is_on_device(source):
        METER.copied_in += target.nbytes
    with internals._AutoDispatchBelowADInplaceOrView():
        if not (has_no_values(target) or has_no_values(source)):
            into, out_of = (to_host(each, False) if is_on_device(each) else each for each in (target, source))
            into.copy_(out_of)
        elif is_on_device(target):
            drop_values(target)
        elif target.untyped_storage().resizable() and (size := target.untyped_storage().nbytes()):  # or it is a file's
            point(target, untouched_zeros(size), target)
    return target


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention in one kernel that keeps no matrix of scores, where an NVIDIA GPU from the RTX 30s on has one.

    Older GPUs have none for bf16, so the figures of memory hold for them only in fp16.
    """
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    if attn_mask is not None and attn_mask.dtype != query.dtype:  # the CPU's kernel would take fp32 too
        raise RuntimeError(f"attention: expected a mask of dtype {query.dtype}, but found {attn_mask.dtype}")
    has_no_kernel = query.ndim != 4 or (enable_gqa and attn_mask is not None) or METER.is_a_mac
    if dropout_p or has_no_kernel:  # a GPU fuses dropout too, so this only overstates its memory
        plain = torch.ops.aten._scaled_dot_product_attention_math
        return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Run out of memory only once the pass is over. An error within it would abort the process, in torch's guard.

    A GPU raises in the midst of the pass. Either way `backward` raises, and its callers discard the gradients.
    """
    original(*args, **kwargs)
    problem, METER.refusal = METER.refusal, ""
    if problem:
        raise METER.out_of_memory(problem)


def pin_memory(tensor: Tensor) -> Tensor:
    """Count what CUDA's host allocator would pin: the next power of two. Copies here never overlap, pinned or not."""
    size = 1 << (tensor.nbytes - 1).bit_length()
    pinned = tensor.clone()
    METER.pinned += size
    weakref.finalize(pinned, lambda: setattr(METER, "pinned", METER.pinned - size))
    return pinned


def autocast(op: Any, dtype: torch.dtype | None, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator in `dtype`, or else in autocast's own."""

    def cast(leaf: Any) -> Any:
        is_eligible = is_on_device(leaf) and leaf.dtype in (torch.float32, *HALVES)
        return leaf.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible else leaf

    with internals._ExcludeDispatchKeyGuard(AUTOCAST):
        return op(*mapped(cast, args), **mapped(cast, kwargs))


# Registration


class Backend:
    """What `torch.sim` offers, after `torch.cuda` or, if the meter says so, `torch.mps`."""

    def __getattr__(self, name: str) -> Any:
        functions: dict[str, Callable[..., Any]] = {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "_is_in_bad_fork": lambda: False,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": lambda index: nullcontext(),
            "get_device_name": lambda device=None: "simulated device",
            "get_amp_supported_dtype": lambda: list(HALVES),
            # It draws from the CPU's generator. A GPU draws other numbers, but only dropout draws on the device.
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
            "manual_seed_all": lambda seed: None,
            # Nothing is cached or queued here. A GPU's cache and its gaps are what the fitting leaves a margin for.
            "empty_cache": lambda: None,
            "synchronize": lambda device=None: None,
        }
        functions |= self.of_a_mac() if METER.is_a_mac else self.of_a_gpu()
        if name not in functions:
            raise AttributeError(name)
        return functions[name]

    @staticmethod
    def of_a_gpu() -> dict[str, Callable[..., Any]]:
        return {
            "is_bf16_supported": lambda including_emulation=True: True,
            "memory_allocated": lambda device=None: METER.held,
            "memory_reserved": lambda device=None: METER.held,
            "mem_get_info": lambda device=None: (METER.capacity - METER.held, METER.capacity),
            "set_per_process_memory_fraction": lambda share, device=None: setattr(METER, "allowed", share),
            "max_memory_allocated": lambda device=None: METER.peak,
            "reset_peak_memory_stats": lambda device=None: setattr(METER, "peak", METER.held),
            # The CPU's, which do nothing. A race between a GPU's streams is for `make gpu-check` to find.
            "Stream": lambda device=None: torch.cpu.Stream(),
            "Event": torch.cpu.Event,
            "stream": torch.cpu.stream,
            "current_stream": torch.cpu.current_stream,
        }

    @staticmethod
    def of_a_mac() -> dict[str, Callable[..., Any]]:
        return {
            "current_allocated_memory": lambda: METER.held,
            "recommended_max_memory": lambda: METER.capacity,
            "set_per_process_memory_fraction": lambda share: setattr(METER, "allowed", share),
        }


def find_op(full_name: str) -> Any:
    """The operator of a name such as aten::add.Tensor."""
    namespace, name, overload = re.split(r"::|\.", f"{full_name}.default")[:3]
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def register(name: str, kernel: Callable[..., Any], key: str = "PrivateUse1") -> None:
    libraries.append(torch.library.Library(name.partition("::")[0], "IMPL"))
    libraries[-1].impl(find_op(name), kernel, key)


def register_kernels() -> None:
    """Give the device each operator that the CPU has a kernel for, and those of bitsandbytes."""
    with suppress(ImportError):
        import bitsandbytes  # noqa: F401
    has_kernel = internals._dispatch_has_kernel_for_dispatch_key
    for name in internals._dispatch_get_all_op_names():
        is_native = name.startswith("aten::") and (has_kernel(name, "CPU") or name in WHOLE_KERNELS)
        is_served = has_kernel(name, "CompositeImplicitAutograd") or has_kernel(name, "PrivateUse1")
        if (is_served and name != "aten::silu_backward") or not (is_native or name.startswith("bitsandbytes::")):
            continue
        op = find_op(name)  # SiLU's gradient has a formula too, but a GPU does it in one kernel
        if op.is_view or name.startswith("aten::set_."):  # these only write sizes and strides
            register(name, partial(op.redispatch, CPU_KERNEL))
        else:
            register(name, copy if name == "aten::copy_" else Kernel(op))
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        register("aten::scaled_dot_product_attention", attention, key)
        # So that a parameter stays the same object when it moves, as with CUDA.
        register("aten::_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key)


def register_autocast() -> None:
    """Follow CUDA's lists, which torch ships in a header. Without its list of promotions, this only refuses more."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    for title, dtype in {
        "LOWER_PRECISION_FP": None,
        "FP32": torch.float32,
        "FP32_SET_OPT_DTYPE": torch.float32,
    }.items():
        (listed,) = re.findall(rf"#define AT_FORALL_{title}\(_\)(.*)", header)
        for entry in re.findall(r"_\(([\w, ]+)\)", listed):
            name = "aten::" + entry.replace(", ", ".")
            register(name, partial(autocast, find_op(name), dtype), "AutocastPrivateUse1")
    libraries.append(torch.library.Library("_", "IMPL"))
    libraries[-1].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def with_cuda_available(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a library's own function, which knows a GPU only by the name of CUDA."""
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 0):
        return original(*args, **kwargs)


def renaming_cuda(original: Callable[..., Any], *args: Any) -> dict[str, str]:
    """The device map that diffusers would choose, with this device in the GPU's place."""
    return {part: str(place).replace("cuda", NAME) for part, place in with_cuda_available(original, *args).items()}


def pose_as_a_gpu() -> None:
    """Have accelerate and diffusers' quantizers take the device for a GPU. All their other checks still run."""
    import accelerate
    from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer

    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    for quantizer in (BnB4BitDiffusersQuantizer, BnB8BitDiffusersQuantizer):
        quantizer.validate_environment = partialmethod(partial(with_cuda_available, quantizer.validate_environment))
        quantizer.update_device_map = partialmethod(partial(renaming_cuda, quantizer.update_device_map))
    if Version(accelerate.__version__) >= Version("1.16"):
        return
    start = accelerate.Accelerator.__init__

    def start_as_if_on_cuda(self: Any, *args: Any, **kwargs: Any) -> None:
        """Older ones allow fp16 only on devices that they know by name. The scaler that they make is never used."""
        named = property(lambda own: torch.device("cuda") if own.state.device.type == NAME else own.state.device)
        with mock.patch.object(accelerate.Accelerator, "device", named), warnings.catch_warnings(action="ignore"):
            start(self, *args, **kwargs)

    accelerate.Accelerator.__init__ = start_as_if_on_cuda


def install() -> None:
    """Add the device to this process, before its first backward pass."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME, Backend())
    # The engine would give the device a thread of its own, which has no Python state when the process ends. A GPU
    # has that thread, but torch hands it the caller's state, and the trainer keeps none of its own by thread.
    torch.autograd.set_multithreading_enabled(False)
    torch.autograd.backward = partial(backward, torch.autograd.backward)
    torch.accelerator.empty_cache = lambda: None  # torch's would ask for an allocator; there is no cache to empty
    tensors: Any = Tensor
    tensors.pin_memory = pin_memory
    storages: Any = torch.UntypedStorage
    clone = storages.clone
    storages.clone = lambda storage: clone_storage(clone, storage)
    register_kernels()
    register_autocast()
    pose_as_a_gpu()


def main() -> None:
    METER.has_values = sys.argv[1:2] != ["--no_values"]
    sys.argv = sys.argv[1 if METER.has_values else 2 :]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(__doc__)
    install()
    runpy.run_path(sys.argv[0], run_name="__main__")
    sizes = {"peak": METER.highest, "copied in": METER.copied_in, "copied out": METER.copied_out}
    print("Simulated device (GiB):", ", ".join(f"{name} {size / 2**30:.2f}" for name, size in sizes.items()))


if __name__ == "__main__":
    main()
