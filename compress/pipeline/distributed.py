"""The processes of one run, under torchrun or accelerate launch. Only bytes pass between them."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from compress.errors import CompressError, first_line
from compress.util.store import Cache

LONGEST_WAIT = timedelta(hours=6)  # The others wait while the first codes and writes the result.


class TeamError(CompressError):
    """Another process failed. What this one has finished is still good."""


@dataclass(frozen=True)
class Team:
    """This process's rank, and the number of processes. The first one leads."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def check_can_share(self, batches: int) -> None:
        if 0 < batches < self.size:
            raise CompressError(
                f"Each of the {self.size} processes needs a batch of samples, and these make only "
                f"{batches}. Raise --samples, or start fewer processes."
            )

    def exchange(self, message: bytes = b"", failed: bool = False) -> list[bytes]:
        """Returns every process's message. All sharing starts so, and thus learns of a failure."""
        if self.size == 1:
            return [message]
        with _naming_loss():
            facts = _gathered(torch.tensor([len(message), failed]), self.size)
            longest = max(1, *(int(length) for length, _ in facts))
            data = torch.frombuffer(bytearray(message.ljust(longest)), dtype=torch.uint8)
            padded = _gathered(data, self.size)
        messages = [each[:n].numpy().tobytes() for each, (n, _) in zip(padded, facts, strict=True)]
        for rank, (_, has_failed) in enumerate(facts):
            if has_failed:
                raise TeamError(f"process {rank} failed: {messages[rank].decode()}")
        return messages

    def counts(self, count: int) -> list[int]:
        return [int(message) for message in self.exchange(b"%d" % count)]

    def reduce(self, tensors: Iterable[torch.Tensor], largest: bool = False) -> None:
        """Replaces each tensor by its sum, or its maximum, over all processes."""
        if self.size > 1:
            self.exchange()
            with _naming_loss():
                for tensor in tensors:
                    dist.all_reduce(tensor, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)

    def gather(self, value: Any) -> list[Any]:
        """Returns every process's value. JSON must be able to hold it."""
        if self.size == 1:
            return [value]
        return [json.loads(message) for message in self.exchange(json.dumps(value).encode())]

    def remember(self, cache: Cache, key: object, compute: Callable[[], Any]) -> Any:
        """A value that any process has in its cache. If none has, they all call `compute`."""
        stored = [value for value in self.gather(cache.recall(key)) if value is not None]
        return stored[0] if stored else cache.remember(key, compute)


ALONE = Team()


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if _launched_size() > 1 else 0


@contextmanager
def joined() -> Iterator[Team]:
    """Joins the launcher's processes, unless the program has a process group for something else."""
    if _launched_size() == 1 or not dist.is_available() or dist.is_initialized():
        yield ALONE
        return
    if has_gpus := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    with _naming_loss():
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo", timeout=LONGEST_WAIT)
    team = Team(dist.get_rank(), dist.get_world_size())
    try:
        yield team
    except TeamError:
        raise
    except Exception as error:
        with suppress(TeamError):
            team.exchange(first_line(error).encode(errors="replace"), failed=True)
        raise
    finally:
        dist.destroy_process_group()


def _launched_size() -> int:
    is_launched = {"RANK", "MASTER_ADDR"} <= set(os.environ)
    return int(os.environ.get("WORLD_SIZE", 1)) if is_launched else 1


def _gathered(tensor: torch.Tensor, size: int) -> list[torch.Tensor]:
    everyone = [torch.empty_like(tensor) for _ in range(size)]
    dist.all_gather(everyone, tensor)
    return everyone


@contextmanager
def _naming_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TeamError(
            "another process of the run was lost: start them all again, and they resume"
        ) from error
