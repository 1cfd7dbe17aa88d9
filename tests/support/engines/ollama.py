import os
from contextlib import contextmanager
from itertools import count

import torch

from engines import free_port, output_of, post, program, serving
from engines.families import TEXT

OPTIONS = {"num_ctx": 2048, "num_thread": 1, "seed": 0}


class Ollama:
    def __init__(self, client, env):
        self.client, self._env, self._numbers = client, env, count()

    def create(self, modelfile):
        name = f"model-{next(self._numbers)}"
        output_of(program("ollama", "ollama"), "create", name, "-f", modelfile, env=self._env)
        return name

    def chat(self, model, messages, **fields):
        fields = {"stream": False, "options": OPTIONS} | fields
        return post(self.client, "/api/chat", model=model, messages=messages, **fields)

    def rendered(self, model, messages, **fields):
        reply = self.chat(model, messages, _debug_render_only=True, **fields)
        return reply["_debug_info"]["rendered_template"]

    def generate(self, model, prompt, **options):
        """Continues raw text. Each new token comes with the 20 likeliest in its place."""
        asked = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": 20}
        options = OPTIONS | options
        return post(
            self.client, "/api/generate", model=model, prompt=prompt, options=options, **asked
        )


@contextmanager
def ollama_server(home):
    port = free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MAX_LOADED_MODELS": "1"}
    with serving([program("ollama", "ollama"), "serve"], port, "/", env) as client:
        yield Ollama(client, env)


def typical_difference(ollama, name, model, tokenizer):
    differences = []
    for words in range(7, len(TEXT.split(" "))):
        prompt = " ".join(TEXT.split(" ")[:words])
        reply, ids = ollama.generate(name, prompt, num_predict=1), tokenizer(prompt).input_ids
        assert reply["prompt_eval_count"] == len(ids)
        if "logprobs" in reply:  # It gives none for half a character.
            found = torch.tensor([each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]])
            with torch.no_grad():
                expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(20).values
            differences.append((found - expected).abs().mean())
    return float(torch.stack(differences).median())
