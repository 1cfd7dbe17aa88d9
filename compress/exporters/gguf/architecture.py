"""A model's settings as llama.cpp reads them, from the model's description."""

from typing import Any, NoReturn

import gguf
import torch
from transformers import PreTrainedModel

from compress.arch import Unsupported, describe
from compress.arch.spec import Attention, DenseMlp, Experts
from compress.errors import CompressError
from compress.exporters.experts import stacks_of

USUAL_SLIDING_PERIOD = 6
ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
# The architectures in which llama.cpp looks for a tensor of factors, for each such kind of RoPE.
TAKES_FACTORS = {"llama3": ("llama",), "longrope": ("phi3",)}
PLAIN_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
SCALED_ROPE_KEYS = PLAIN_ROPE_KEYS | {"factor", "original_max_position_embeddings"}

Settings = dict[str, Any]


class Architecture:
    """A model as one of llama.cpp's architectures.

    Attributes:
        model: The model, which needs no weights.
        spec: Its description.
        family: What the description says of llama.cpp.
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
        self.attention = next(m for m in self.spec.mixers if isinstance(m, Attention))
        self.caveats: list[str] = []
        self._check()
        self.settings = self._sizes() | self._mlps() | self._rope() | self._windows()
        self.settings |= self.family.settings

    def refuse(self, what: str) -> NoReturn:
        raise CompressError(
            f"llama.cpp would run this {self.spec.family} model wrongly, because of its "
            f"{what}: use --format dense"
        )

    def rope_factors(self) -> dict[gguf.MODEL_TENSOR, torch.Tensor]:
        """What each frequency is divided by, for the kinds of RoPE that no setting describes."""
        rope = self.config.rope_parameters
        if rope.get("rope_type") == "longrope":
            return {
                gguf.MODEL_TENSOR.ROPE_FACTORS_LONG: torch.tensor(rope["long_factor"]),
                gguf.MODEL_TENSOR.ROPE_FACTORS_SHORT: torch.tensor(rope["short_factor"]),
            }
        if rope.get("rope_type") != "llama3":
            return {}
        width = self.attention.head_dim
        plain = rope["rope_theta"] ** -(torch.arange(0, width, 2).double() / width)
        return {gguf.MODEL_TENSOR.ROPE_FREQS: plain / self._rotary().inv_freq}

    def _rotary(self) -> Any:
        """A new rotary module, since the model's may have lost precision or be on meta."""
        return type(self.model.get_submodule(self.spec.ropes[0].module))(self.config)

    def _check(self) -> None:
        for what, differs in self.family.differences.items():
            if differs:
                self.refuse(what)
        for mlp in (block.mlp for block in self.spec.blocks):
            if isinstance(mlp, DenseMlp | Experts) and mlp.activation != self.family.activation:
                self.refuse(f"activation, {mlp.activation}")

    def _sizes(self) -> Settings:
        config, attention = self.config, self.attention
        return {
            "vocab_size": config.vocab_size,
            "block_count": len(self.spec.blocks),
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "attention.head_count": attention.heads,
            "attention.head_count_kv": attention.kv_heads,
            "attention.key_length": attention.head_dim,
            "attention.value_length": attention.head_dim,
            "attention.layer_norm_rms_epsilon": float(self.spec.norm.eps),
        }

    def _mlps(self) -> Settings:
        mlps = [block.mlp for block in self.spec.blocks]
        dense = [mlp for mlp in mlps if isinstance(mlp, DenseMlp)]
        experts = next((mlp for mlp in mlps if isinstance(mlp, Experts)), None)
        if experts is None:
            return {"feed_forward_length": dense[0].width}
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
        settings = {
            "feed_forward_length": dense[0].width if dense else width,
            "expert_count": experts.count,
            "expert_used_count": router.top_k,
            "expert_feed_forward_length": width,
        }
        if experts.shared:
            settings["expert_shared_feed_forward_length"] = experts.shared.width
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

    def _rope(self) -> Settings:
        both = self.config.rope_parameters
        rope, local = both.get("full_attention", both), both.get("sliding_attention")
        rotated = self.attention.head_dim
        if self.family.partial_rope:
            rotated = int(rotated * rope.get("partial_rotary_factor", 1))
        settings = {"dimension_count": rotated, "freq_base": float(rope["rope_theta"])}
        if local:
            if local["rope_type"] != "default":
                self.refuse(f"{local['rope_type']} RoPE in sliding layers")
            # llama.cpp reads the first, and Ollama's own engine the second.
            settings["freq_base_swa"] = settings["local.freq_base"] = float(local["rope_theta"])
        settings |= {f"scaling.{key}": value for key, value in self._rope_scaling(rope).items()}
        return {f"rope.{key}": value for key, value in settings.items()}

    def _rope_scaling(self, rope: Settings) -> Settings:
        kind = rope["rope_type"]
        original = {"original_context_length": rope.get("original_max_position_embeddings")}
        if kind == "default":
            return {}
        if self.name in TAKES_FACTORS.get(kind, ()):
            gain = {"attn_factor": float(self._rotary().attention_scaling)}
            return original | gain if kind == "longrope" else {}
        if kind not in ("linear", "yarn") or set(rope) - SCALED_ROPE_KEYS:
            self.refuse(f"{kind} RoPE")
        return {"type": kind, "factor": float(rope["factor"])} | (
            original if kind == "yarn" else {}
        )

    def _windows(self) -> Settings:
        windows = [mixer.window for mixer in self.spec.mixers if isinstance(mixer, Attention)]
        if not self.family.slides:  # The context then ends where sliding would begin.
            lengths = [self.config.max_position_embeddings, *filter(None, windows)]
            return {"context_length": min(lengths)}
        slides = [window is not None for window in windows]
        period = max(USUAL_SLIDING_PERIOD, len(slides) + 1)
        if not all(slides):
            period = slides.index(False) + 1
        if slides != [(index + 1) % period != 0 for index in range(len(slides))]:
            self.refuse("order of sliding layers")
        return {
            "attention.sliding_window": self.config.sliding_window,
            "attention.sliding_window_pattern": period,
        }
