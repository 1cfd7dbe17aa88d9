"""/v1/embeddings, and /v1/rerank as Cohere, Jina and vLLM have it."""

import base64
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from compress.errors import CompressError
from compress.models.pooling import normalize
from compress.serve.api.fields import Fields, Inputs, Items, Json, Positive, new_id
from compress.serve.encoder import Encoder

MOST_INPUTS = 2048

Document = Annotated[str, BeforeValidator(lambda x: x.get("text") if isinstance(x, dict) else x)]


class EmbeddingRequest(Fields):
    input: Annotated[Inputs, Field(max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    truncate: bool = False


class RerankRequest(Fields):
    query: str
    documents: Annotated[Items[Document], Field(min_length=1, max_length=MOST_INPUTS)]
    top_n: Positive | None = None
    return_documents: bool | None = None
    truncate: bool = False


async def embed(encoder: Encoder, name: str, body: bytes) -> Json:
    asked = EmbeddingRequest.model_validate_json(body)
    vectors, tokens = await encoder.embed(asked.input, asked.truncate)
    if asked.dimensions and asked.dimensions != len(vectors[0]):
        if asked.dimensions > len(vectors[0]):
            raise CompressError(f"the model has only {len(vectors[0])} dimensions: ask for fewer")
        vectors = [normalize(vector[: asked.dimensions]) for vector in vectors]
    data = []
    for index, vector in enumerate(vectors):
        values: object = vector.tolist()
        if asked.encoding_format == "base64":
            values = base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": values})
    return {"object": "list", "model": name, "data": data, "usage": _usage(tokens)}


async def rerank(encoder: Encoder, name: str, body: bytes) -> Json:
    asked = RerankRequest.model_validate_json(body)
    scores, tokens = await encoder.rerank(asked.query, asked.documents, asked.truncate)
    results: list[Json] = [
        {"index": index, "relevance_score": float(score)} for index, score in enumerate(scores)
    ]
    if asked.return_documents is not False:
        for result, text in zip(results, asked.documents, strict=True):
            result["document"] = {"text": text}
    results.sort(key=lambda result: -result["relevance_score"])
    best = results[: asked.top_n]
    return {"id": new_id("rerank-"), "model": name, "results": best, "usage": _usage(tokens)}


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
