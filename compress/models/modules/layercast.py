"""LayerCast (Yuan et al., 2025): weights stay in 16 bits, and everything is computed in FP32.

The paper widens a layer's weights just before its product. Our kernels widen them in registers, and
on a CPU add in an order that follows neither the batch nor the threads.

Paper: https://arxiv.org/abs/2506.09501
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.errors import CompressError
from compress.formats import Dense
from compress.models.modules.experts import can_split, split_experts
from compress.models.modules.matrices import packed_like
from compress.models.modules.packed import PackedEmbedding, PackedModule
from compress.models.trace.structure import is_projection, matrix_of


def cast_by_layer(model: PreTrainedModel) -> None:
    """Gives the model's 16-bit matrices to kernels as they are, and widens all else."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise CompressError("an offloaded model can't be cast by layer: give it more memory")
    for name, fused in list(model.named_modules()):
        if can_split(fused):
            experts = split_experts(model, name)
            for side, stack in experts.fused_names.items():
                matrices = experts.unstack(side, fused.get_parameter(stack).detach())
                experts.load_state_dict(matrices, strict=False, assign=True)
    embedding = model.get_input_embeddings()
    for name, module in list(model.named_modules()):
        is_table = module is embedding and isinstance(module, nn.Embedding)
        if isinstance(module, PackedModule) or not (is_table or is_projection(module)):
            continue
        matrix = matrix_of(module).detach()
        if matrix.dtype in (torch.bfloat16, torch.float16):
            model.set_submodule(name, _holding(module, matrix))
    model.float().train(model.training)
    model.save_pretrained = _refuse_saving


def _holding(module: nn.Module, matrix: torch.Tensor) -> PackedModule:
    """A module that computes as this one does, in FP32, on the matrix as it is."""
    weight = Dense.holding(matrix.contiguous())
    packed: PackedModule
    if isinstance(module, nn.Embedding):
        gain = float(getattr(module, "embed_scale", 1))
        packed = PackedEmbedding(weight.format, torch.float32, gain)
    else:
        packed = packed_like(module, weight.format, torch.float32)
    return packed.hold(weight, matrix.device).to(matrix.device)


def _refuse_saving(*args: Any, **kwargs: Any) -> None:
    raise CompressError("a model that is cast by layer can't be saved: load it without layercast")
