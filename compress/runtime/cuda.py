"""The CUDA backend. At small batches launches cost more than matmuls, so a step is a CUDA graph.

A graph finds each sequence's cache through a table of addresses. So one graph serves every batch
with the same number of tokens, whatever their sequences and however long those have grown.
"""

import threading
from dataclasses import dataclass

import torch
from transformers import DynamicCache, PreTrainedModel

from compress.arch import DecoderSpec, Unsupported
from compress.formats import Dense
from compress.kernels import Kernel
from compress.kernels.triton import decoder
from compress.kv.base import LayerState
from compress.kv.recurrent import RecurrentState
from compress.runtime.batch import Batch, Entry, split_step
from compress.runtime.dynamic_cache import read_new_tokens, write_cache
from compress.runtime.native import NativeBackend
from compress.runtime.state import DenseKV

_Outputs = tuple[torch.Tensor, torch.Tensor]  # The head's inputs, and the logits.


@dataclass
class _Graph:
    inputs: decoder.Step  # Each replay reads these very tensors,
    outputs: _Outputs | None = None  # and writes these.
    captured: torch.cuda.CUDAGraph | None = None


class CudaBackend(NativeBackend):
    longest_step = 8  # A draft fits. A prompt is faster through the modules' fused attention.
    prompt_tokens = 2048

    def __init__(self, model: PreTrainedModel, spec: DecoderSpec) -> None:
        super().__init__(model, spec, decoder)
        self._graphs: dict[int, _Graph] = {}
        self._lock = threading.Lock()
        with torch.cuda.device(self.device):
            # Only one graph runs at a time, so all can share their working memory.
            self._pool = torch.cuda.graph_pool_handle()
            self._capturing = torch.cuda.Stream()
            self._last_stream = torch.cuda.current_stream()

    def matrix_for(self, kernel: Kernel) -> Kernel:
        if kernel.name == "reference" and not isinstance(kernel.format, Dense):
            raise Unsupported(f"{kernel.format.label} has no GPU kernel")
        return kernel

    def vector_for(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(torch.float32, copy=True)

    @torch.no_grad()
    def step(self, batch: Batch) -> torch.Tensor:
        for entry in batch:  # On a GPU, a bad index would end the whole process's use of it.
            if not 0 <= min(entry.tokens) <= max(entry.tokens) < self.decoder.embedding.format.rows:
                raise IndexError("token id out of range")
        return split_step(batch, self._is_decoding, self._decode, self._prefill)

    def _is_decoding(self, entry: Entry) -> bool:
        """The modules would leave a recurrent layer no state for each guess."""
        return len(entry.tokens) <= self.longest_step or entry.guesses > 0

    def _decode(self, batch: Batch) -> torch.Tensor:
        """Each token is a row of the step, which attends to its sequence's cache up to itself."""
        rows: list[list[tuple[int, int, int]]] = []
        wanted: list[int] = []
        for sequence, tokens, count, guesses, _ in batch:
            sequence.reserve(len(tokens), guesses)
            by_layer = [_table_entries(state, len(tokens)) for state in sequence.layers]
            rows += map(list, zip(*by_layer, strict=True))
            wanted += range(len(rows) - count, len(rows))
        ids = torch.tensor([token for entry in batch for token in entry.tokens], device=self.device)
        # Some formats can't be looked up in a graph.
        embedded = self.decoder.embedding.decoded_rows(ids).contiguous()
        if given := [entry.embedded.hidden for entry in batch if entry.embedded]:
            embedded = torch.cat(given) / self.spec.embedding_gain
        layer_inputs = embedded[:, :0]
        if self.spec.per_layer_embedding:
            layer_inputs = self.layer_inputs(
                ids, (embedded * self.spec.embedding_gain).to(self.dtype)
            )
        table = torch.tensor(rows, device=self.device)
        inputs = decoder.Step(embedded, self.rotary(batch), layer_inputs, table, self.dtype)
        with self._lock, torch.cuda.device(self.device):
            torch.cuda.current_stream().wait_stream(self._last_stream)
            self._last_stream = torch.cuda.current_stream()
            hidden, logits = self._run(inputs)
            is_wanted = any(entry.sequence.on_hidden for entry in batch)
            self.advance(batch, hidden.to(torch.float32, copy=True) if is_wanted else None)
            if len(wanted) < len(rows):
                logits = logits[torch.tensor(wanted, dtype=torch.long, device=self.device)]
            logits = logits.to(torch.float32, copy=True)
        return self.finish(logits)

    def _run(self, inputs: decoder.Step) -> _Outputs:
        graph = self._graphs.get(len(inputs.embedded))
        if graph is None:  # A size's first step compiles its kernels, which a capture can't.
            with torch.inference_mode(False):
                self._graphs[len(inputs.embedded)] = _Graph(inputs.clone())
            return self.decoder.step(inputs)
        graph.inputs.copy_(inputs)
        if graph.captured is None or graph.outputs is None:
            return self._capture(graph)
        graph.captured.replay()
        return graph.outputs

    def _capture(self, graph: _Graph) -> _Outputs:
        """Takes the step once, which gives cuBLAS its workspace for the stream, and records it."""
        captured = torch.cuda.CUDAGraph()
        self._capturing.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capturing):
            outputs: _Outputs = self.decoder.step(graph.inputs)
            captured.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                graph.outputs = self.decoder.step(graph.inputs)
            finally:
                captured.capture_end()
        torch.cuda.current_stream().wait_stream(self._capturing)
        graph.captured = captured
        return outputs

    def _prefill(self, entry: Entry) -> torch.Tensor:
        sequence, tokens, count, _, embedded = entry
        cache, position = DynamicCache(), sequence.position
        write_cache(cache, [sequence], None)
        given = {"input_ids": torch.tensor([tokens], device=self.device)}
        hidden = self.model.get_decoder()(
            **{"inputs_embeds": embedded.hidden[None].to(self.dtype)} if embedded else given,
            position_ids=torch.arange(position, position + len(tokens), device=self.device)[None],
            use_cache=True,
            cache=cache,
        ).last_hidden_state[0]
        if sequence.on_hidden:
            sequence.on_hidden(sequence.length, hidden.float())
        read_new_tokens(cache, sequence, len(tokens))
        return self.finish(self.model.lm_head(hidden[-max(1, count) :])[:count].float())


def _table_entries(state: LayerState, tokens: int) -> list[tuple[int, int, int]]:
    """What the kernels are told of one layer's state, for each of a sequence's rows."""
    if isinstance(state, DenseKV):
        address, place = state.buffer.data_ptr(), state.length - state.first
        return [(address, state.capacity, place + row) for row in range(tokens)]
    if not isinstance(state, RecurrentState):
        return [(0, 0, 0)] * tokens
    unkept = [state.after[0]] * (tokens - len(state.after))
    path = [each.data_ptr() for each in (state.current, *unkept, *state.after)]
    return [(path[row], path[row + 1], 0 if row else tokens) for row in range(tokens)]
