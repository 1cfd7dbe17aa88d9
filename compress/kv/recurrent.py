"""What a recurrent layer remembers of one sequence, and how transformers' modules see that."""

from collections.abc import Collection, Iterator
from typing import Any, Self

import torch
from torch.nn.functional import pad
from transformers.cache_utils import LinearAttentionLayer

from compress.arch.spec import Mamba2, Recurrent, ShortConv
from compress.kernels.cpu.extension import native
from compress.kv.base import LayerState

STRIP = 16  # The columns of a head's state that lie together.


class RecurrentState(LayerState):
    """A state is one FP32 vector: the convolution's last inputs, and then the recurrence's state.

    Those are [taps - 1, channels], padded to whole strips, and [heads, strips, key_dim, STRIP].
    A token can't be taken out of a state, so one is kept for each guessed token and each mark.
    """

    def __init__(self, mixer: Recurrent, dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is the model's, in which its modules take the convolution's inputs."""
        super().__init__()
        self.mixer, self._dtype = mixer, dtype
        self._inputs = (mixer.convolution.taps - 1, mixer.convolution.channels)
        self._strips = (0, 0, 0, STRIP)
        if not isinstance(mixer, ShortConv):
            sizes = mixer.recurrence
            self._strips = (sizes.heads, -(-sizes.value_dim // STRIP), sizes.key_dim, STRIP)
        self._device = device
        self._history: list[torch.Tensor] = []  # The states after the last tokens, in order.
        self._spare: list[torch.Tensor] = []
        self._marks: dict[int, torch.Tensor] = {}
        self._native: tuple[list[int], Any] = ([], None)
        self.after: list[torch.Tensor] = []  # Where the next step leaves its last tokens' states.

    @property
    def current(self) -> torch.Tensor:
        if not self._history:
            self._history = [self._allocate()]
        return self._history[-1]

    @property
    def native(self) -> Any:
        states = [self.current, *self.after]
        if (key := [state.data_ptr() for state in states]) != self._native[0]:
            before, *after = (state.numpy() for state in states)
            self._native = key, native.RecurrentCache(before, after)
        return self._native[1]

    def reserve(self, tokens: int, guesses: int = 0) -> None:
        current, has_certain = self.current, guesses < tokens
        if has_certain:
            self._spare += self._history[:-1]
            self._history = [current]
        while len(self._spare) < guesses:
            self._spare.append(self._allocate())
        self.after = [current] * has_certain + self._spare[:guesses]

    def advance(self, tokens: int) -> None:
        guessed = [state for state in self.after if state is not self.current]
        self._history += guessed
        del self._spare[: len(guessed)]
        self.length += tokens

    def mark(self, kept: Collection[int]) -> None:
        self._marks = {at: state for at, state in self._marks.items() if at in kept}
        self._marks[self.length] = self.current.clone()

    def can_return_to(self, length: int) -> bool:
        return not length or length in self._marks or self.length - length < len(self._history)

    def drop(self, tokens: int) -> None:
        if tokens < len(self._history):
            self._spare += [self._history.pop() for _ in range(tokens)]
        elif tokens:
            self.copy_from(self, self.length - tokens)
            tokens = 0
        self.length -= tokens
        self._marks = {at: state for at, state in self._marks.items() if at <= self.length}

    def copy_from(self, other: Self, tokens: int) -> None:
        back, state = other.length - tokens, self._allocate()
        if tokens:
            is_recent = back < len(other._history)
            state.copy_(other._history[-1 - back] if is_recent else other._marks[tokens])
        self._history, self.length = [state], tokens

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from (*self._history, *self._spare, *self._marks.values())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": ([], None)}

    def read(self, layer: LinearAttentionLayer, row: int, length: int) -> None:
        """Takes over one row of transformers' cache, which stands for `length` tokens."""
        self._history, self.length = [self.current], length
        inputs, strips = self._parts(self.current)
        given = layer.conv_states[0][row]
        inputs.copy_(given.T[given.shape[1] - len(inputs) :])
        if strips.numel():
            state = layer.recurrent_states[0][row]
            state = state.mT if isinstance(self.mixer, Mamba2) else state
            state = pad(state, (0, -state.shape[2] % STRIP))
            strips.copy_(state.unflatten(2, (-1, STRIP)).transpose(1, 2))

    @staticmethod
    def show(states: list["RecurrentState"], layer: LinearAttentionLayer, columns: int) -> None:
        """Fills transformers' empty layer with a row for each state."""
        first = states[0]
        mixer = first.mixer
        inputs, strips = first._parts(torch.stack([state.current for state in states]))
        # Its convolutions keep one input more than they need.
        layer.update_conv_state(pad(inputs.mT, (1, 0)).to(first._dtype))
        layer.cumulative_length_linear.fill_(columns)
        if not isinstance(mixer, ShortConv):
            state = strips.transpose(2, 3).flatten(3)[..., : mixer.recurrence.value_dim]
            state = state.mT if isinstance(mixer, Mamba2) else state
            layer.update_recurrent_state(state.contiguous())

    def _parts(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, strips = (torch.Size(shape).numel() for shape in (self._inputs, self._strips))
        rows = states.shape[:-1]
        return (
            states[..., :inputs].view(*rows, *self._inputs),
            states[..., states.shape[-1] - strips :].view(*rows, *self._strips),
        )

    def _allocate(self) -> torch.Tensor:
        inputs, strips = (torch.Size(shape).numel() for shape in (self._inputs, self._strips))
        # Outside inference mode too, since a sequence that began in it may go on without.
        with torch.inference_mode(False):
            size = inputs + -inputs % STRIP + strips
            return torch.zeros(size, dtype=torch.float32, device=self._device)


def state_without_keys(mixer: Any, dtype: torch.dtype, device: torch.device) -> LayerState:
    """An empty state for a block that stores no keys."""
    return RecurrentState(mixer, dtype, device) if isinstance(mixer, Recurrent) else LayerState()
