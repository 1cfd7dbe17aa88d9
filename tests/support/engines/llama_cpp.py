import base64
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from engines import free_port, output_of, post, program, serving


def run(name, *arguments):
    return output_of(program("llama.cpp", name), *arguments)


class LlamaServer:
    def __init__(self, client):
        self.client = client

    def tokens(self, text):
        return post(self.client, "/tokenize", content=text, add_special=True)["tokens"]

    def rendered(self, messages):
        return post(self.client, "/apply-template", messages=messages)["prompt"]

    def complete(self, prompt, vocabulary, **options):
        # The grammar keeps it from ending on half a character, for which it gives no figures.
        asked = {"n_predict": 1, "n_probs": vocabulary, "grammar": 'root ::= "a"'} | options
        return post(self.client, "/completion", prompt=prompt, **asked)

    def with_image(self, before, png, after):
        """A prompt with an image in it."""
        marker = self.client.get("/props").json().get("media_marker", "<__media__>")
        data = [base64.b64encode(png).decode()]
        return {"prompt_string": before + marker + after, "multimodal_data": data}

    def log_probabilities(self, prompt, vocabulary):
        """Of each token that could follow the prompt."""
        (reply,) = self.complete(prompt, vocabulary)["completion_probabilities"]
        by_id = {each["id"]: each["logprob"] for each in reply["top_logprobs"]}
        return torch.tensor([by_id[token] for token in range(vocabulary)])


@contextmanager
def llama_server(file, *flags):
    port = free_port()
    command = [program("llama.cpp", "llama-server"), "-m", file, "--port", port, "-t", 1]
    with serving([*command, "-c", 512, "-np", 1, "--no-warmup", *flags], port, "/health") as client:
        yield LlamaServer(client)


def scored_windows(file, text_file, windows, length, threads=2):
    """The tokens of each window, and the log-probabilities that follow those of its second half."""
    with TemporaryDirectory() as folder:
        dump = Path(folder, "logits")
        sizes = "-c", length, "-b", length, "--chunks", windows, "-t", threads, "--no-warmup"
        run("llama-perplexity", "-m", file, "-f", text_file, *sizes, "--kl-divergence-base", dump)
        _, vocabulary, windows = np.fromfile(dump, np.int32, 3, offset=8).tolist()
        tokens = np.fromfile(dump, np.int32, windows * length, offset=20).reshape(windows, length)
        padded = vocabulary + vocabulary % 2
        row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", padded)])
        rows = np.fromfile(dump, row, offset=20 + tokens.nbytes).reshape(windows, -1)
    values = rows["codes"][..., :vocabulary] * rows["scale"][..., None] + rows["least"][..., None]
    return torch.from_numpy(tokens).long(), torch.from_numpy(values)
