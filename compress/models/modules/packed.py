"""Modules that keep their weights packed."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import nn

from compress.formats import Dense, Format, Weight
from compress.kernels import Kernel, prepare
from compress.models.modules import operators
from compress.models.modules.placeholder import Placeholder


class PackedModule(nn.Module):
    """Holds one weight in a kernel's layout, and shows it to `state_dict` in the portable one.

    `weight` is a placeholder of no size, which carries the dtype and the device.
    """

    weight: torch.Tensor
    dense_class: ClassVar[type[nn.Module]]

    def __init__(self, format: Format, dtype: torch.dtype, tied_to: "PackedModule | None") -> None:
        nn.Module.__init__(self)
        self.format = format
        self.weight = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
        self._tied_to = (tied_to,)  # In a tuple, so that it is not taken for a submodule.
        self._kernel: Kernel | None = None
        self._key = operators.register(self)
        if tied_to is None:
            for name, spec in format.specs().items():
                self.register_buffer(name, torch.empty(spec.shape, dtype=spec.dtype, device="meta"))

    @property
    def is_tied(self) -> bool:
        return self._tied_to[0] is not None

    @property
    def is_undisturbed(self) -> bool:
        """Whether its kernel is in memory, and no hook or patch would run in a call."""
        state = vars(self)
        is_wrapped = "forward" in state or state["_forward_hooks"] or state["_forward_pre_hooks"]
        return self._kernel is not None and not is_wrapped

    @property
    def kernel(self) -> Kernel:
        if self._tied_to[0] is not None:
            return self._tied_to[0].kernel
        # Offloaded buffers are there only during a call, so nothing can be kept.
        return self._kernel or prepare(self.stored(), self.weight.device)

    def stored(self) -> Weight:
        """The weight in the portable layout of its format."""
        if self._tied_to[0] is not None:
            return self._tied_to[0].stored()
        if self._kernel is not None:
            return self._kernel.stored()
        return Weight(self.format, {name: self.get_buffer(name) for name in self.format.specs()})

    def dequantize(self) -> torch.Tensor:
        """The dense matrix, as [outputs, inputs] in the module's dtype."""
        stored, like = self.stored(), self.weight
        if isinstance(stored.format, Dense):  # Bit for bit, where the dtype is the same.
            return stored.tensors["values"].to(like.device, like.dtype, copy=True)
        slabs = (stored.take(rows).decode() for rows in stored.format.slabs())
        return torch.cat([slab.to(like.device, like.dtype) for slab in slabs])

    @property
    def W_q(self) -> torch.Tensor:
        """PEFT calls `dequantize` on a module that has this, where DoRA needs the dense matrix."""
        return self.weight

    def unpack(self) -> None:
        """Turns this module into an ordinary dense one, in place, so that it can be trained."""
        matrix = nn.Parameter(self.dequantize())
        self._buffers.clear()
        for name in ("format", "_tied_to", "_kernel", "_key"):
            delattr(self, name)
        self.__class__ = self.dense_class  # type: ignore[assignment]
        self.weight = matrix

    def guard(self) -> None:
        """Makes the placeholder refuse changes. Loading has replaced it by a plain parameter."""
        tied_to = self._tied_to[0]
        if tied_to is not None:
            tied_to.guard()
            self.weight = tied_to.weight
        elif not isinstance(self.weight, Placeholder):
            self.weight = Placeholder.like(self.weight)

    def hold(self, weight: Weight, device: torch.device) -> Self:
        """Hands the weight to a kernel on the device."""
        self.format = weight.format
        self._kernel = prepare(weight, device)
        self._list_buffers()
        return self

    def _list_buffers(self) -> None:
        """Lets memory counts see what the kernel holds: as bytes, which no cast touches."""
        if self._kernel is not None:
            self._buffers.clear()
            for name, tensor in self._kernel.tensors.items():
                raw = tensor.reshape(-1).view(torch.uint8)
                self.register_buffer(f"packed_{name}", raw, persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self._kernel is None:
            return super()._apply(fn, recurse)
        before = next(iter(self._kernel.tensors.values())).device
        self._buffers.clear()
        super()._apply(fn, recurse)
        if self.weight.device != before:
            return self.hold(self.stored(), self.weight.device)
        self._list_buffers()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._key = operators.register(self)
        self._list_buffers()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        is_alone = not memo
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if is_alone and isinstance(twin.weight, Placeholder):
            # PEFT copies each of its `modules_to_save`, and then makes the copy trainable.
            twin.weight.on_training = twin.unpack
        return twin

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._kernel is not None:
            destination.update({prefix + name: t for name, t in self.stored().tensors.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        names = self.format.specs()
        if self._kernel is not None and all(prefix + name in state_dict for name in names):
            weight = Weight(self.format, {name: state_dict.pop(prefix + name) for name in names})
            weight.check(prefix.rstrip("."))
            self.hold(weight, self.weight.device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_parameters(self) -> None:
        """There is nothing random to reset."""

    def extra_repr(self) -> str:
        return f"{self.format.rows} x {self.format.columns}, {self.format.label}"


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, kernel: Kernel) -> torch.Tensor:
        ctx.kernel = kernel
        return kernel.multiply(x.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.kernel.multiply_transposed(gradients[0]), None


class PackedProjection(PackedModule):
    """A matmul with a packed weight. One that is `tied_to` an embedding uses the kernel of that.

    A loaded mixture's experts are of this class and not `nn.Linear`s, so that PEFT finds the same
    layers in it as in the dense model.
    """

    dense_class = nn.Linear
    bias: nn.Parameter | None

    def __init__(
        self,
        format: Format,
        dtype: torch.dtype,
        bias: nn.Parameter | None = None,
        tied_to: PackedModule | None = None,
    ) -> None:
        super().__init__(format, dtype, tied_to)
        self.out_features, self.in_features = format.rows, format.columns
        self.register_parameter("bias", bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input.reshape(-1, input.shape[-1])
        if x.shape[1] != self.in_features:
            raise ValueError(f"expected {self.in_features} input features, not {x.shape[1]}")
        if torch.compiler.is_compiling():  # Otherwise the dispatcher would cost more than a token.
            dtype = x.dtype if self.bias is None else torch.float32
            y = operators.multiply(x, self._key, self.out_features, dtype)
        else:
            y = _Matmul.apply(x, self.kernel) if x.requires_grad else self.kernel.multiply(x)
        if self.bias is not None:
            y = y + self.bias
        return y.to(input.dtype).view(*input.shape[:-1], self.out_features)


class PackedLinear(PackedProjection, nn.Linear):  # type: ignore[misc]
    """A packed projection that takes the place of a linear layer."""


class ScaledEmbedding(nn.Embedding):
    """What a packed embedding becomes when it is unpacked."""

    embed_scale: float

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) * self.embed_scale


class PackedEmbedding(PackedModule, nn.Embedding):
    """An embedding. `gain` is the factor by which some families scale what they look up."""

    dense_class = ScaledEmbedding

    def __init__(
        self,
        format: Format,
        dtype: torch.dtype,
        gain: float = 1.0,
        tied_to: PackedModule | None = None,
    ) -> None:
        super().__init__(format, dtype, tied_to)
        self.num_embeddings, self.embedding_dim = format.rows, format.columns
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq, self.sparse = 2.0, False, False
        self.gain = self.embed_scale = gain  # PEFT scales its update by the second.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            values = operators.lookup(
                input.flatten(), self._key, self.embedding_dim, self.weight.dtype
            )
        else:
            values = self.look_up(input.flatten()).to(self.weight.dtype)
        return values.view(*input.shape, self.embedding_dim)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """The scaled rows. While a CUDA graph is captured, the ids can't be checked."""
        is_captured = ids.is_cuda and torch.cuda.is_current_stream_capturing()
        rows = self.kernel.decoded_rows(ids) if is_captured else self.kernel.lookup(ids)
        return rows.mul_(self.gain)
