"""Fused experts, taken apart so that each expert's matrices are projections like any other."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from compress.kernels import Grouped, prepare_grouped
from compress.models.modules import operators
from compress.models.modules.packed import PackedLinear, PackedProjection
from compress.models.modules.placeholder import ExpertsPlaceholder

GROUPED_TOKENS = 512  # In one matmul, which bounds the working memory.


def is_fused_experts(module: nn.Module) -> bool:
    """Whether the module follows transformers' common interface for experts."""
    down = getattr(module, "down_proj", None)
    return isinstance(down, nn.Parameter) and down.ndim == 3 and hasattr(module, "is_transposed")


class SplitExperts(nn.Module):
    """Stands in for fused experts. `up[e]` and `down[e]` are expert e's two projections."""

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        self.is_transposed = bool(fused.is_transposed)
        self.fused_names = {
            "up": "gate_up_proj" if fused.has_gate else "up_proj",
            "down": "down_proj",
        }
        self.up, self.down = (self._split(fused, name) for name in self.fused_names.values())
        self.num_experts = len(self.down)
        self._shapes = {name: fused.get_parameter(name).shape for name in self.fused_names.values()}
        for name, parameter in fused.named_parameters(recurse=False):
            if name in self.fused_names.values():  # A placeholder, as in PackedModule.
                parameter = nn.Parameter(parameter.new_empty(0), requires_grad=False)
            self.register_parameter(name, parameter)
        for name, child in fused.named_children():
            self.add_module(name, child)
        # Only the family's activation is wanted of it, so it keeps no parameters.
        shell = copy.copy(fused)
        shell._parameters = {}
        self.activate: Any = shell._apply_gate if fused.has_gate else shell.act_fn
        self._grouped: dict[str, Grouped] = {}
        self._key = operators.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._key = operators.register(self)
        if isinstance(self._parameters.get("down_proj"), ExpertsPlaceholder):
            self.guard()

    def guard(self) -> None:
        """Makes the placeholders refuse changes, and take the updates of PEFT's adapters."""
        for name, shape in self._shapes.items():
            placeholder = ExpertsPlaceholder.like(self.get_parameter(name))
            placeholder.ds_shape = shape
            setattr(self, name, placeholder)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_grouped": {}}

    def _split(self, fused: nn.Module, name: str) -> nn.ModuleList:
        stack = fused.get_parameter(name)
        count, rows, columns = (stack.mT if self.is_transposed else stack).shape
        return nn.ModuleList(
            nn.Linear(columns, rows, bias=False, device="meta", dtype=stack.dtype)
            for _ in range(count)
        )

    def side_of(self, fused_name: str) -> str | None:
        """Whether a fused tensor holds the "up" or the "down" matrices, or neither."""
        return next((side for side, name in self.fused_names.items() if name == fused_name), None)

    def unstack(self, side: str, stack: torch.Tensor) -> dict[str, torch.Tensor]:
        """A fused tensor as this module's weights, by name."""
        matrices = stack.mT if self.is_transposed else stack
        return {f"{side}.{expert}.weight": matrix for expert, matrix in enumerate(matrices)}

    def restack(self, matrices: list[torch.Tensor]) -> torch.Tensor:
        """One side's matrices as the family's fused tensor."""
        stack = torch.stack(matrices)
        return stack.mT.contiguous() if self.is_transposed else stack

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if torch.compiler.is_compiling() and self._is_plain_call(hidden_states):
            return operators.experts(hidden_states, top_k_index, top_k_weights, self._key)
        return self.mix(hidden_states, top_k_index, top_k_weights)

    def _is_plain_call(self, x: torch.Tensor) -> bool:
        """Whether the call needs no gradient, and PEFT has added no update to the experts."""
        return not x.requires_grad and "parametrizations" not in self._modules

    def mix(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Sums the outputs of each token's chosen experts, with the router's weights."""
        if self._is_plain_call(hidden_states) and all(map(self._is_grouped, self.fused_names)):
            parts = (x.split(GROUPED_TOKENS) for x in (hidden_states, top_k_index, top_k_weights))
            return torch.cat([self._grouped_mix(*part) for part in zip(*parts, strict=True)])
        output = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            if expert < self.num_experts:  # The index past the last stands for no expert.
                tokens, rank = torch.where(top_k_index == expert)
                weighted = (
                    self.run(expert, hidden_states[tokens]) * top_k_weights[tokens, rank, None]
                )
                output.index_add_(0, tokens, weighted.to(output.dtype))
        return output

    def _is_grouped(self, side: str) -> bool:
        """Whether a grouped kernel stands for these experts as they are now."""
        experts: Any = self._modules[side]
        kernels = [
            expert._kernel
            for expert in experts
            if type(expert) in (PackedProjection, PackedLinear) and expert.is_undisturbed
        ]
        if len(kernels) < self.num_experts:
            self._grouped.pop(side, None)
        elif side not in self._grouped or self._grouped[side].experts != kernels:
            self._grouped[side] = prepare_grouped(kernels)
        return side in self._grouped

    def _grouped_mix(
        self, x: torch.Tensor, index: torch.Tensor, gates: torch.Tensor
    ) -> torch.Tensor:
        chosen, order = index.flatten().long().sort(stable=True)

        def project(side: str, inputs: torch.Tensor) -> torch.Tensor:
            y = self._grouped[side].multiply(inputs, chosen)
            if (bias := self._parameters.get(f"{self.fused_names[side]}_bias")) is not None:
                y += pad(bias, (0, 0, 0, 1))[chosen]
            return y.to(x.dtype)

        y = project("down", self.activate(project("up", x[order // index.shape[1]])))
        by_token = torch.empty_like(y).index_copy_(0, order, y).view(*index.shape, y.shape[1])
        return (by_token * gates[..., None]).sum(1).to(x.dtype)

    def run(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        return self._project("down", expert, self.activate(self._project("up", expert, x)))

    def _project(self, side: str, expert: int, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = getattr(self, side)[expert](x)
        for left, right in getattr(getattr(self, self.fused_names[side]), "updates", ()):
            factors = [factor[expert] for factor in (left, right) if factor is not None]
            update = x
            for factor in factors if self.is_transposed else [f.T for f in reversed(factors)]:
                update = update @ factor.to(x.dtype)
            y = y + update
        bias = getattr(self, f"{self.fused_names[side]}_bias", None)
        return y if bias is None else y + bias[expert]


def can_split(module: nn.Module) -> bool:
    """Whether `SplitExperts` computes the same as this module."""
    return is_fused_experts(module) and not getattr(module, "has_post_expert_norm", False)


def split_experts(model: nn.Module, name: str) -> SplitExperts:
    """Replaces the fused experts of this name by split ones, without weights."""
    split = SplitExperts(model.get_submodule(name))
    model.set_submodule(name, split)
    return split
