"""The torch function mode that decides which device each tensor is on, and enforces CUDA's rules.

The device belongs to a storage, so views, parameters and detached tensors inherit it.
"""

import traceback
import weakref
from collections import Counter
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")

MOVES = {"to", "cuda", "cpu", "type_as"}
UNTOUCHED = {"device", "_parse_to", "__set__", "_has_compatible_shallow_copy_type", "backward"}
READ_ONLY_SHAPES = {"view_as", "expand_as", "reshape_as", "is_same_size"}
FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
NEED_HOST_MEMORY = {"numpy", "__array__", "pin_memory"}
MATMULS = {"matmul", "__matmul__", "mm", "bmm", "mv", "addmm", "addmm_", "einsum", "linear"}
# The host needs their result, or its size.
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
WAITING |= {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.layout == torch.strided and not value.is_meta else []
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def names_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class Gpu:
    """The state of the device.

    `counts` has launches, waits, captures, replays, "bytes up" and "bytes down". A launch is a
    Triton kernel, or a torch call that writes on the GPU. `kernels` counts the former by name.
    """

    def __init__(self, memory):
        self.memory = memory
        self.allocated = self.peak = 0
        self.counts, self.kernels = Counter(), Counter()
        self.refusals = []
        self.capture = None
        self.storages = weakref.WeakValueDictionary()
        self.is_present = True

    def holds(self, tensor):
        """That includes constants which the product cached on an earlier pretend GPU."""
        return not tensor.is_meta and hasattr(tensor.untyped_storage(), "is_on_gpu")

    def place(self, tensor):
        if not self.holds(tensor):
            storage = tensor.untyped_storage()
            if self.allocated + storage.nbytes() > self.memory:
                raise torch.OutOfMemoryError("The pretend GPU is out of memory.")
            storage.is_on_gpu = True
            self.storages[id(storage)] = storage
            self._allocate(storage.nbytes())
            weakref.finalize(storage, self._allocate, -storage.nbytes())
        return tensor

    def _allocate(self, nbytes):
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)

    def wait(self, cause):
        self.counts["waits"] += 1
        if self.capture:
            self.refuse(f"{cause} waits for the GPU while a graph is captured")

    def transfer(self, tensor, is_upload):
        self.counts["bytes up" if is_upload else "bytes down"] += tensor.nbytes
        self.wait("a copy between the host and the GPU")

    def refuse(self, reason):
        frames = [f for f in traceback.extract_stack() if "pretend_cuda" not in f.filename]
        self.refusals.append(f"{reason}, at {frames[-1].filename}:{frames[-1].lineno}")
        raise RuntimeError(reason)


_CpuGenerator = torch.Generator


class _AnyGenerator(type(_CpuGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self._device = CUDA if names_cuda(device) else CPU

    @property
    def device(self):
        return self._device


class Mode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        kwargs = dict(kwargs or {})
        if name in UNTOUCHED or not self._gpu.is_present:
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in MOVES:
            return self._move(name, args[0], args[1:], kwargs)
        return self._call(func, name, args, kwargs)

    def _attribute(self, getter, tensor):
        answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
        name = getattr(getter.__self__, "__name__", "")
        if name in answers and self._gpu.holds(tensor):
            return answers[name]
        value = getter(tensor)
        if name == "grad" and value is not None and self._gpu.holds(tensor):
            self._gpu.place(value)
        return value

    def _move(self, name, tensor, args, kwargs):
        gpu = self._gpu
        was_there = gpu.holds(tensor)
        copy = kwargs.pop("copy", False)
        if name in ("cuda", "cpu"):
            args, kwargs = [name], {}
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and gpu.holds(args[0]):
            device = CUDA
        if tensor.is_meta or (device is not None and device.type == "meta"):
            return tensor.to(device and torch.device("meta"), dtype)
        goes_there = was_there if device is None else device.type == "cuda"
        crosses = goes_there != was_there
        if crosses:
            gpu.transfer(tensor, goes_there)
        layout = layout or torch.preserve_format
        convert = partial(tensor.to, CPU, dtype, copy=copy or crosses, memory_format=layout)
        return self._run(convert, [tensor], goes_there)

    def _call(self, func, name, args, kwargs):
        gpu = self._gpu
        tensors = tensors_in([args, kwargs])
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is not None:
            is_there = names_cuda(device)
            kwargs["device"] = CPU if is_there else device
        elif name in {"__getitem__", "__setitem__", "copy_"} | READ_ONLY_SHAPES:
            is_there = gpu.holds(args[0])
        else:
            is_there = any(map(gpu.holds, tensors))
        if name in FROM_HOST_DATA and tensors and name != "new_tensor":
            moved = {"dtype": kwargs.get("dtype"), "copy": name == "tensor"}
            return self._move("to", args[0], [CUDA if is_there else CPU], moved)
        if is_there or any(map(gpu.holds, tensors)):
            self._check(name, args, kwargs, tensors)
        generator = kwargs.get("generator")
        if generator is not None and names_cuda(generator.device) != is_there:
            gpu.refuse(f"{name} was given a generator of another device")
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_there and (is_in_place or name == "__setitem__"):
            gpu.counts["launches"] += 1
        return self._run(partial(func, *args, **kwargs), tensors, is_there, "empty" not in name)

    def _run(self, call, inputs, is_there, is_launch=True):
        if not is_there:
            return call()
        gpu = self._gpu
        result = gpu.capture.record(call, inputs) if gpu.capture else call()
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        fresh = [t for t in tensors_in(result) if id(t.untyped_storage()) not in known]
        for tensor in fresh:
            gpu.place(tensor)
        if fresh and is_launch:
            gpu.counts["launches"] += 1
        return result

    def _check(self, name, args, kwargs, tensors):
        """For a call that involves the GPU. Scalars on the host may mix with its tensors."""
        gpu = self._gpu
        on_host = [tensor for tensor in tensors if tensor.ndim and not gpu.holds(tensor)]
        if name in NEED_HOST_MEMORY:
            gpu.refuse(f"{name} needs a tensor in host memory")
        elif name in ("__getitem__", "__setitem__"):
            self._check_indexing(*args)
        elif name == "copy_":
            if gpu.holds(args[0]) != gpu.holds(args[1]):
                gpu.transfer(args[1], gpu.holds(args[0]))
        elif name in WAITING or name in FROM_HOST_DATA:
            gpu.wait(name)
        elif name in MATMULS and not tensors[0].is_floating_point():
            gpu.refuse(f"CUDA has no {name} of integers")
        if name in {"__getitem__", "__setitem__", "copy_"} | READ_ONLY_SHAPES:
            return
        if on_host and kwargs.get("device") is None:
            gpu.refuse(f"{name} mixes tensors on the GPU and the host")

    def _check_indexing(self, tensor, index, value=None):
        gpu = self._gpu
        indices = [part for part in tensors_in(index) if part.ndim]
        if not gpu.holds(tensor) and any(map(gpu.holds, indices)):
            gpu.refuse("a tensor on the host was indexed with one on the GPU")
        if any(part.dtype == torch.bool or not gpu.holds(part) for part in indices):
            gpu.wait("indexing by a mask or from the host")
        if isinstance(value, torch.Tensor) and gpu.holds(value) != gpu.holds(tensor):
            if indices and value.numel() > 1:
                gpu.refuse("an indexed assignment mixes the GPU and the host")
            gpu.transfer(value, gpu.holds(tensor))
