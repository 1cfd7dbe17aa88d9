"""The figures that need all of a model's outputs at once."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

NEIGHBOURS = 10
FEWEST_EMBEDDINGS = 20  # With no more than these, any model would keep most neighbours.
QUERIES_AT_ONCE = 512
FEWEST_DOCUMENTS = 3  # Of a query, for its ranking to count.


def neighbours(embeddings: torch.Tensor, count: int) -> torch.Tensor:
    """The indices of the nearest others of each unit vector, as [vectors, count]."""
    found = []
    for queries in torch.arange(len(embeddings)).split(QUERIES_AT_ONCE):
        cosines = embeddings[queries] @ embeddings.T
        cosines[torch.arange(len(queries)), queries] = -torch.inf
        found.append(cosines.topk(count).indices)
    return torch.cat(found)


def top_ten_overlap(found: torch.Tensor, expected: torch.Tensor) -> float | None:
    """The fraction of its ten nearest neighbours that an example keeps."""
    _, distinct = np.unique(expected.numpy(), axis=0, return_index=True)  # Copies would tie.
    if len(distinct) <= FEWEST_EMBEDDINGS:
        return None
    ours, theirs = (neighbours(each[distinct], NEIGHBOURS) for each in (found, expected))
    return float((ours[:, :, None] == theirs[:, None]).any(-1).float().mean())


def agreement_of_scores(
    found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], queries: Sequence[str | None]
) -> dict[str, float]:
    """Compares each example's scores. A correlation is NaN where a side has one score for all."""
    from scipy.stats import pearsonr, spearmanr

    def joined(indices: Sequence[int]) -> list[np.ndarray]:
        sides = ([side[index].flatten() for index in indices] for side in (found, expected))
        return [torch.cat(side).double().numpy() for side in sides]

    ours, theirs = joined(range(len(found)))
    figures = {"mean_absolute_error": float(np.abs(ours - theirs).mean())}
    by_query = defaultdict(list)
    for index, query in enumerate(queries):
        by_query[query].append(index)
    rankings = [each for query, each in by_query.items() if query and len(each) >= FEWEST_DOCUMENTS]
    with warnings.catch_warnings(action="ignore"):
        if len(ours) > 1:
            figures["correlation"] = float(pearsonr(ours, theirs).statistic)
            figures["rank_correlation"] = float(spearmanr(ours, theirs).statistic)
        # Where the original ranks nothing, there is no ranking to keep.
        ranked = [sides for sides in map(joined, rankings) if np.ptp(sides[1]) > 0]
        if ranked:
            within = [spearmanr(*sides).statistic for sides in ranked]
            figures["query_rank_correlation"] = float(np.mean(within))
    return figures


def error_rates(found: Sequence[str], expected: Sequence[str]) -> tuple[float, float]:
    """The word and character error rates, without regard to letter case or punctuation."""
    import jiwer

    plain = jiwer.Compose(
        [
            jiwer.ToLowerCase(),
            jiwer.SubstituteRegexes({r"[\s-]": " "}),
            jiwer.RemovePunctuation(),
            jiwer.RemoveMultipleSpaces(),
            jiwer.Strip(),
        ]
    )
    references, hypotheses = plain(list(expected)), plain(list(found))
    return float(jiwer.wer(references, hypotheses)), float(jiwer.cer(references, hypotheses))
