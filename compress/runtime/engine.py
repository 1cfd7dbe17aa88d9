"""Chooses a model's backend, and keeps it true to the model as that changes."""

import threading
from collections.abc import Mapping
from importlib.util import find_spec

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from compress.arch import Unsupported, describe, is_listed
from compress.arch.memory import check_stores_keys
from compress.display import log
from compress.errors import first_line
from compress.formats import Format
from compress.kernels import cpu
from compress.kernels.base import has_kernels
from compress.kv import CacheFactory
from compress.runtime.batch import Backend
from compress.runtime.changes import Fingerprint, check_unpatched
from compress.runtime.cpu import CpuBackend
from compress.runtime.eager import EagerBackend
from compress.runtime.native import NativeBackend
from compress.runtime.quantized import QuantizedBackend, steps_natively
from compress.runtime.verify import verify_cpu, verify_cuda


class Engine:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._lock = threading.Lock()
        self._fingerprint: Fingerprint | None = None
        self._native: NativeBackend | str = ""
        self._warned: set[str] = set()

    @torch.no_grad()
    def native(self) -> NativeBackend | str:
        """The native backend for the model as it is now, or else the reason why it has none."""
        with self._lock:
            if Fingerprint(self._model) != self._fingerprint:
                self._native = ""  # The old one's memory may be needed.
                try:
                    self._native = _build(self._model)
                except Unsupported as reason:
                    self._native = str(reason)
                self._fingerprint = Fingerprint(self._model)
            return self._native

    def backend(self, cache: CacheFactory | None = None, speculative: bool = False) -> Backend:
        """The fastest backend, with a warning if that is not native.

        Args:
            cache: Makes the sequences' states, if those are to be quantized.
            speculative: Whether tokens will have to be taken back.
        """
        native = self.native()
        if isinstance(native, str):
            self.warn(native)
        elif cache is not None and not steps_natively(native, cache):
            self.warn(f"the native step can't read the KV cache {cache.spec} here")
        if cache is not None:
            return QuantizedBackend(self._model, cache, native)
        if isinstance(native, NativeBackend):
            return native
        return EagerBackend(self._model, speculative and _only_attends(self._model))

    def warn(self, reason: str) -> None:
        """Says, once for each reason, that the fast path is lost."""
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("Generation runs eagerly, which is slower, because %s.", reason)


def why_not_covered(config: PreTrainedConfig, formats: Mapping[str, Format]) -> str | None:
    """Why a checkpoint would run eagerly on a CPU, as far as its config and formats tell."""
    if cpu.native is None:
        return "the CPU kernels were not built"
    if not is_listed(config):
        return _no_description(config)
    try:
        with torch.device("meta"):
            describe(AutoModelForCausalLM.from_config(config.get_text_config()))
    except Unsupported as reason:
        return str(reason)
    for name, format in formats.items():
        if not has_kernels(format):
            return f"{name} is {format.label}, which has no C++ kernel"
    return None


def _build(model: PreTrainedModel) -> NativeBackend:
    if not is_listed(model.config):
        raise Unsupported(_no_description(model.config))
    check_unpatched(model)
    spec = describe(model)
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise Unsupported("the model is spread over several devices")
    if model.device.type == "cpu":
        backend = CpuBackend(model, spec)
        verify_cpu(backend)
        return backend
    if model.device.type != "cuda":
        raise Unsupported(f"there is no native step for the device {model.device.type}")
    if not find_spec("triton"):
        raise Unsupported("Triton is not installed")
    from compress.runtime.cuda import CudaBackend

    try:
        on_gpu = CudaBackend(model, spec)
        verify_cuda(on_gpu)
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Compilers and drivers raise many kinds. The modules may still run.
        raise Unsupported(f"no CUDA graph could be made ({first_line(error)})") from error
    return on_gpu


def _no_description(config: PreTrainedConfig) -> str:
    return f"the native step has no description of {config.model_type} blocks"


def _only_attends(model: PreTrainedModel) -> bool:
    try:
        check_stores_keys(model)
    except Unsupported:
        return False
    return True
