"""A model's settings as llama.cpp reads them, from the model's description."""

from collections.abc import Sequence
from typing import Any, NoReturn

import gguf
from transformers import PreTrainedModel

from compress.arch import Unsupported, describe
from compress.arch.spec import (
    Attention,
    Clamp,
    DenseMlp,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Mamba2,
    Mlp,
    ShortConv,
    SideBySide,
)
from compress.errors import CompressError
from compress.exporters.experts import stacks_of
from compress.exporters.gguf.positions import rope_settings

USUAL_SLIDING_PERIOD = 6
ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
USUAL_CLAMP = Clamp(alpha=1.702, limit=7.0)

Settings = dict[str, Any]


class Architecture:
    """A model as one of llama.cpp's architectures.

    Attributes:
        model: The model, which needs no weights.
        spec: Its description.
        family: What the description says of llama.cpp.
        attention: Its first attention without a window, or else its first.
        settings: The file's entries for the architecture, without its name in front.
        caveats: Differences that don't stop the export.

    Raises:
        CompressError: llama.cpp would run the model differently.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.config = model, model.config.get_text_config()
        try:
            self.spec = describe(model)
            if self.spec.gguf is None:
                raise Unsupported(f"the export does not cover {self.spec.family}")
        except Unsupported as reason:
            raise CompressError(
                f"{type(model).__name__} can't be exported to GGUF, because {reason}: "
                "use --format dense"
            ) from None
        self.family = self.spec.gguf
        self.name = self.family.architecture
        attentions = [m for m in self.spec.mixers if isinstance(m, Attention | LatentAttention)]
        if not attentions:
            self.refuse("lack of attention")
        self.attention = min(attentions, key=lambda each: bool(getattr(each, "window", None)))
        self.caveats: list[str] = []
        self._check()
        self.settings = self._sizes() | self._attention() | self._recurrence() | self._mlps()
        self.settings |= rope_settings(self) | dict(self.family.settings)

    def refuse(self, what: str) -> NoReturn:
        raise CompressError(
            f"llama.cpp would run this {self.spec.family} model wrongly, because of its "
            f"{what}: use --format dense"
        )

    def _check(self) -> None:
        for what, differs in self.family.differences.items():
            if differs:
                self.refuse(what)
        for mlp in (_dense_part(block.mlp) or block.mlp for block in self.spec.blocks):
            usual = (self.family.activation, USUAL_CLAMP)
            if isinstance(mlp, DenseMlp | Experts) and mlp.activation not in usual:
                self.refuse(f"activation, {mlp.activation}")

    def _sizes(self) -> Settings:
        config = self.config
        return {
            "vocab_size": config.vocab_size,
            "block_count": len(self.spec.blocks),
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "attention.head_count": self.attention.heads,
            "attention.layer_norm_rms_epsilon": float(self.spec.norm.eps),
        }

    def _attention(self) -> Settings:
        attention = self.attention
        if isinstance(attention, LatentAttention):
            return self._latent_attention(attention)
        # llama.cpp knows most blocks without attention by their having no KV heads.
        usual = [attention if isinstance(m, GatedDeltaNet) else m for m in self.spec.mixers]
        kv_heads = [each.kv_heads if isinstance(each, Attention) else 0 for each in usual]
        return self._windows() | {
            "attention.head_count_kv": _by_block(kv_heads),
            "attention.key_length": attention.head_dim,
            "attention.value_length": attention.head_dim,
        }

    def _latent_attention(self, attention: LatentAttention) -> Settings:
        """llama.cpp attends to the latent itself, as one KV head."""
        if not attention.interleaved_rope:
            self.refuse("rope_interleave")
        query = self.model.get_submodule(attention.query_up or attention.query)
        return {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": query.in_features if attention.query_up else 0,
            "attention.kv_lora_rank": attention.latent_dim,
            "attention.key_length": attention.latent_dim + attention.rope_dim,
            "attention.value_length": attention.latent_dim,
            "attention.key_length_mla": query.out_features // attention.heads,
            "attention.value_length_mla": attention.value_dim,
        }

    def _windows(self) -> Settings:
        windows = [attention.window for attention in self.spec.attentions]
        if not self.family.slides:  # The context then ends where sliding would begin.
            lengths = [self.config.max_position_embeddings, *filter(None, windows)]
            return {"context_length": min(lengths)}
        slides = [window is not None for window in windows]
        pattern: int | list[bool] = slides
        if self.family.slides != "anywhere":
            pattern = _period(slides) or self.refuse("order of sliding layers")
        return {
            "attention.sliding_window": self.config.sliding_window,
            "attention.sliding_window_pattern": pattern,
        }

    def _recurrence(self) -> Settings:
        mixers = self.spec.mixers
        mixer = next((m for m in mixers if isinstance(m, GatedDeltaNet | Mamba2 | ShortConv)), None)
        if mixer is None:
            return {}
        if isinstance(mixer, ShortConv):
            return {"shortconv.l_cache": mixer.convolution.taps}
        state = mixer.recurrence
        settings = {
            "ssm.conv_kernel": mixer.convolution.taps,
            "ssm.state_size": state.key_dim,
            "ssm.group_count": state.key_heads,
            "ssm.time_step_rank": state.heads,
            "ssm.inner_size": state.heads * state.value_dim,
        }
        if isinstance(mixer, Mamba2):
            if mixer.step_limits != (0, float("inf")):
                self.refuse("time_step_limit")
            return settings
        if state.key_dim != state.value_dim:
            self.refuse("linear_value_head_dim")
        period = _period([isinstance(each, GatedDeltaNet) for each in mixers])
        return settings | {"full_attention_interval": period or self.refuse("order of layers")}

    def _mlps(self) -> Settings:
        mlps = [block.mlp for block in self.spec.blocks]
        widths = [part.width if (part := _dense_part(mlp)) else 0 for mlp in mlps]
        if not self.spec.mixtures:
            return {"feed_forward_length": _by_block(widths)}
        experts, dense = self.spec.mixtures[0], [mlp for mlp in mlps if isinstance(mlp, DenseMlp)]
        if dense and not (self.family.leading_dense_blocks and mlps[: len(dense)] == dense):
            self.refuse("blocks without experts")
        router = experts.router
        if self.family.normalises_routing not in (None, router.normalise):
            if self.name != "qwen3moe":
                self.refuse("norm_topk_prob")
            # Every released Qwen3 mixture sets it. Only the class's default leaves it off.
            self.caveats.append(
                "llama.cpp always normalises a Qwen3 router's weights, and this config has "
                "norm_topk_prob off, so the file will predict differently from the model."
            )
        width = stacks_of(experts.module, self.model.get_submodule(experts.module))[-1].shape[2]
        usual = dense[0].width if dense else width
        widths = [own or (usual if mlp else 0) for own, mlp in zip(widths, mlps, strict=True)]
        settings = {
            "feed_forward_length": _by_block(widths),
            "expert_count": experts.count,
            "expert_used_count": router.top_k,
            "expert_feed_forward_length": width,
        }
        if experts.shared:
            settings["expert_shared_feed_forward_length"] = experts.shared.width
        if experts.latent:
            settings["moe_latent_size"] = self.model.get_submodule(experts.latent[0]).out_features
        if self.family.leading_dense_blocks:
            settings["leading_dense_block_count"] = len(dense)
        if router.groups > 1:
            settings["expert_group_count"] = router.groups
            settings["expert_group_used_count"] = router.top_groups
        if self.family.normalises_routing is None:
            return settings | {
                "expert_gating_func": int(gguf.ExpertGatingFuncType[router.scoring.upper()]),
                "expert_weights_norm": bool(router.normalise),
                "expert_weights_scale": float(router.scale),
            }
        return settings


def _dense_part(mlp: Mlp | None) -> DenseMlp | None:
    if isinstance(mlp, SideBySide):
        return mlp.dense
    return mlp if isinstance(mlp, DenseMlp) else None


def _by_block(values: Sequence[int]) -> int | list[int]:
    """A setting has one value for all blocks, or one for each."""
    return values[0] if len(set(values)) == 1 else list(values)


def _period(is_usual: list[bool]) -> int | None:
    """The n for which every n-th block is the unusual one, if there is such a number."""
    period = max(USUAL_SLIDING_PERIOD, len(is_usual) + 1)
    if not all(is_usual):
        period = is_usual.index(False) + 1
    return period if is_usual == [(i + 1) % period != 0 for i in range(len(is_usual))] else None
