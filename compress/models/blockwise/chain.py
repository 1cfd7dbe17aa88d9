"""Running batches through a model whose blocks form a chain, one block at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compress.formats import Weight
from compress.models.blockwise.activations import Activations
from compress.models.blockwise.feed import Feed, HeadInputs
from compress.models.blockwise.model import BlockwiseModel
from compress.models.trace.block_call import Batch, Call, Recorder


def enter_blocks(
    record: Recorder, batches: list[Any], device: torch.device, *stores: Activations
) -> list[list[Call]]:
    """Puts the first block's inputs into `stores`, and returns the calls by batch and block."""
    calls = []
    for index, batch in enumerate(batches):
        hidden, by_block = record(_on(device, batch))
        calls.append(by_block)
        for store in stores:
            store[index] = hidden
    return calls


def _on(device: torch.device, batch: Batch) -> Batch:
    moved: Batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)
    return moved


class ChainFeed(Feed):
    """Each block's outputs are stored as the next one's inputs, so a finished block can go."""

    keeps_blocks = False
    _calls: list[list[Call]]

    def resume(self, finished: int) -> int:
        return self.inputs.resume(finished)

    def start(self, block: int, embedding: Callable[[], Weight | None]) -> None:
        model = self.model
        model.load_outside(model.read(None))
        enter = partial(enter_blocks, model.recorder(), self.batches, model.device)
        if block > 0:
            self._calls = enter()
        else:
            self._calls = enter(self.inputs[0].original)
            if (compressed := embedding()) is not None:
                model.load_embedding(compressed)
            enter(self.inputs[0].compressed)
        if model.structure.embedding:
            model.free(model.structure.embedding)

    def calls(self, block: int) -> list[Call]:
        return [by_block[block] for by_block in self._calls]

    def advance(self, block: int, run: Callable[[Activations], None]) -> None:
        run(self.inputs[block + 1].compressed)
        self.inputs.mark_ready(block + 1)

    def head_inputs(self, with_error: bool) -> Iterator[HeadInputs]:
        blocks, head = self.model.structure.blocks, str(self.model.structure.head)
        record = self.model.recorder()
        last = self.inputs[len(blocks)]
        for index, batch in enumerate(self.batches):
            ids = _on(self.model.device, batch)
            x = record.input_of(head, ids, last.compressed[index])
            yield x, record.input_of(head, ids, last.original[index]) - x if with_error else None


class Trace:
    """The forward pass of the unchanged model, with the hidden states between its blocks.

    Args:
        model: It must be on its device, with nothing loaded.
        batches: Token ids.
        folder: For the hidden states.
        kept: For how many of the latest blocks the inputs are kept.
        with_head: Whether the head is loaded, which `logits` needs.
    """

    def __init__(
        self,
        model: BlockwiseModel,
        batches: list[torch.Tensor],
        folder: Path,
        kept: int,
        with_head: bool = True,
    ) -> None:
        self.model = model
        self.batches = batches
        slots = range(min(kept, len(model.structure.blocks) + 1))
        self._states = [Activations(folder / f"before-{slot}", model.device) for slot in slots]
        tensors = model.read(None)
        model.load_outside(tensors)
        tied = model.module.all_tied_weights_keys
        heads = {name: tensors[first] for name, first in tied.items() if first in tensors}
        if (head := f"{model.structure.head}.weight") in tensors:
            heads[head] = tensors[head]
        if with_head:
            model.load(heads)
        self._calls = enter_blocks(model.recorder(), batches, model.device, self.before(0))

    def calls(self, block: int) -> list[Call]:
        """The block's arguments for each batch."""
        return [by_block[block] for by_block in self._calls]

    def before(self, block: int) -> Activations:
        """The hidden states that enter a block."""
        return self._states[block % len(self._states)]

    def run_blocks(self) -> Iterator[int]:
        """Runs each block on all batches, and yields its index."""
        for index, name in enumerate(self.model.structure.blocks):
            self.model.load(self.model.read(name))
            block = self.model.module.get_submodule(name)
            for batch, call in enumerate(self.calls(index)):
                with torch.no_grad():
                    self.before(index + 1)[batch] = call(block, self.before(index)[batch])
            self.model.unload(name)
            yield index

    def last(self, batch: int) -> torch.Tensor:
        """The last block's output for a batch, after `run_blocks`."""
        return self.before(len(self.model.structure.blocks))[batch]

    def logits(self, batch: int, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """A batch's logits after `run_blocks`, or if the last block had given `hidden`."""
        ids = self.batches[batch].to(self.model.device)
        return self.model.recorder().logits_of(ids, self.last(batch) if hidden is None else hidden)
