"""Writing a checkpoint in a form that needs no compress to load."""

import copy
import math
import os
import shutil
from pathlib import Path

from compress.checkpoint.companions import copy_companions
from compress.checkpoint.expand import dense_skeleton, dense_tensors
from compress.checkpoint.loading import load_any
from compress.checkpoint.manifest import PLAIN_KEY, read_manifest
from compress.checkpoint.output import Output
from compress.checkpoint.shards import shard_name, write_index, write_json, write_shard
from compress.display import progress
from compress.models import hub
from compress.models.resize import SHAPES, widened
from compress.models.shards import Shards
from compress.models.source import build_skeleton, stored_names

SHARD_BYTES = 1e9


def export_dense(
    model: str | os.PathLike[str], path: str | os.PathLike[str], trust_remote_code: bool = False
) -> Path:
    """Decodes a shard at a time, into the source's dtype."""
    location = hub.locate(model, code=trust_remote_code)
    manifest = read_manifest(location.folder)
    output = Output(path)
    with output.claimed():
        output.check(location.folder, overwrite=None)
        packed = load_any(location, trust_remote_code=trust_remote_code)
        skeleton = dense_skeleton(packed)
        whole = copy.deepcopy(skeleton.config)
        vars(whole).pop(SHAPES, None)
        shapes = {
            n: t.shape for n, t in build_skeleton(whole, trust_remote_code).state_dict().items()
        }
        parts: list[list[str]] = [[]]
        total = 0
        for name in stored_names(skeleton):
            if total > len(parts) * SHARD_BYTES:
                parts.append([])
            parts[-1].append(name)
            total += math.prod(shapes[name]) * packed.dtype.itemsize
        output.check_space(total, scratch=0)

        shutil.rmtree(output.work, ignore_errors=True)
        output.staged.mkdir(parents=True)
        names = [shard_name(index, len(parts)) for index in range(len(parts))]
        unused = Shards.open(hub.shard_paths(location.folder)).read(manifest.unused_tensors)
        with progress("Exporting", len(parts)) as advance:
            for name, part in zip(names, parts, strict=True):
                extra = unused if part is parts[-1] else {}
                tensors = dense_tensors(packed, skeleton, part)
                tensors |= {
                    n: widened(n, t, shapes[n]) for n, t in tensors.items() if t.shape != shapes[n]
                }
                write_shard(output.staged / name, tensors | extra)
                advance(1)
        write_index(output.staged, names)
        copy_companions(location.folder, output.staged, trust_remote_code)
        config = hub.read_json(location.folder / hub.CONFIG)
        for key in ("quantization_config", PLAIN_KEY, SHAPES):
            config.pop(key, None)
        write_json(output.staged / hub.CONFIG, config)
        output.publish()
    return output.path
