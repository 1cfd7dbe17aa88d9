"""Generating on the native step and eagerly, to compare them."""

import tiny
import torch

from compress.runtime.scheduler import Request, Scheduler


def by_modules(model, *args, **options):
    return type(model).generate(model, *args, **options)


def both(model, ids, **options):
    """The native step's output and the modules', from the same seed."""
    options = {"max_new_tokens": 12, "return_dict_in_generate": True} | options
    outputs = []
    for generate in (model.generate, lambda *a, **k: by_modules(model, *a, **k)):
        torch.manual_seed(0)
        outputs.append(generate(ids, output_logits=True, **options))
    return outputs


def assert_same(found, expected, tolerance=1e-4):
    assert torch.equal(found.sequences, expected.sequences)
    assert tiny.relative_error(torch.stack(found.logits), torch.stack(expected.logits)) < tolerance


def padded(lengths):
    ids = tiny.ids(len(lengths), max(lengths))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return ids.masked_fill(~mask, 1), mask.long()


class Greedy:
    """Keeps the logits that it was given."""

    def __init__(self, tokens):
        self.logits, self.finished, self._tokens = [], False, tokens

    def __call__(self, logits):
        self.logits.append(logits.clone())
        self.finished = len(self.logits) == self._tokens
        return logits.argmax(-1).tolist()


def request(backend, prompt, tokens=6, proposer=None):
    return Request(backend.new_sequences([prompt]), Greedy(tokens), proposer)


def alone(backend, prompt, tokens=6, proposer=None):
    Scheduler(backend).run(made := request(backend, prompt, tokens, proposer))
    return made


def assert_identical(found, expected, tolerance=0):
    assert found.sequences[0].tokens == expected.sequences[0].tokens
    logits = (torch.cat(each.sampler.logits) for each in (found, expected))
    assert tiny.relative_error(*logits) <= tolerance
