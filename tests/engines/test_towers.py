import io

import pytest
import torch
from engines import towers
from engines.families import VOCABULARY, typical_gap
from engines.llama_cpp import llama_server
from PIL import Image

import compress

LARGEST_GAP = 0.05
TINTS = torch.tensor([[1, 0.6, 0.3], [0.3, 0.6, 1]])  # Two large images of noise look alike.


@pytest.mark.parametrize("name", towers.KINDS)
def test_llama_cpp_sees_the_same_image(name, out):
    kind, (model, tokenizer) = towers.KINDS[name], towers.model_and_tokenizer(name)
    compress.run(model, out, tokenizer=tokenizer, scheme="Q8_0", effort="fast", export_to="gguf")
    file = compress.export(out, out.with_suffix(".gguf"), format="gguf")
    draw = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (2, 3, kind.side, kind.side), generator=draw)
    image, other = (noise * TINTS[..., None, None]).byte()
    png = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(png, "png")
    start, within, end = kind.marks
    ids = tokenizer(f"The{start}{within * kind.tokens}{end}rain", return_tensors="pt").input_ids
    is_image = (ids == tokenizer.convert_tokens_to_ids(within)).long()
    loaded = compress.load(out, dtype=torch.float32, expand=True)
    with torch.no_grad():
        expected, unrelated = (
            loaded(input_ids=ids, **kind.inputs(pixels / 255, is_image)).logits[0, -1:]
            for pixels in (image, other)
        )
    with llama_server(file, "--mmproj", file.with_name(f"mmproj-{file.name}")) as server:
        prompt = server.with_image("The", png.getvalue(), "rain")
        found = server.log_probabilities(prompt, VOCABULARY)[None]
    assert typical_gap(found, expected) < min(LARGEST_GAP, typical_gap(found, unrelated) / 3)
