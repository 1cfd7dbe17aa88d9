"""Opens a model for the server, as the kind of model that it is."""

from compress.checkpoint.caches import check_spec
from compress.checkpoint.loading import load_any, load_tokenizer, use_layercast
from compress.errors import CompressError
from compress.models.device import choose_device
from compress.models.pooling import is_embedder
from compress.models.source import hub
from compress.models.source.kinds import continues_text
from compress.serve.assistant import Assistant, Drafting
from compress.serve.encoder import Encoder
from compress.util.memory import free_memory


def open_served(
    model: str,
    *,
    base: str | None = None,
    draft: Drafting | None = None,
    kv: str | None = None,
    kv_memory: int | None = None,
    layercast: bool = False,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Assistant | Encoder:
    """A language model, an embedder or a reranker. The arguments are `compress serve`'s flags."""
    check_spec(kv)
    location = hub.locate(model, base=base, code=trust_remote_code)
    tokenizer, chosen = load_tokenizer(location, trust_remote_code), choose_device(device)
    loaded = load_any(location, None, chosen, trust_remote_code)
    if layercast:
        use_layercast(loaded)
    embedders = [place.folder for place in (location, location.base) if place]
    embedders = [folder for folder in embedders if is_embedder(folder)]
    if continues_text(loaded) and not embedders:
        assistant = Assistant.of(location, loaded, tokenizer, draft, kv, trust_remote_code)
        assistant.limit_memory(kv_memory or free_memory(chosen) // 2)
        return assistant
    if draft or kv or kv_memory:
        raise CompressError("--draft, --kv and --kv-memory are for language models: leave them out")
    return Encoder(loaded, tokenizer, embedders[0] if embedders else location.folder)
