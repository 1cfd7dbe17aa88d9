import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

import compress
from compress.text.pictured import has_images


def image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype="uint8"))


def test_images_calibrate_the_tokens_of_images(tmp_path):
    processor, photos = tiny.save_llava(source := tmp_path / "source"), tmp_path / "photos"
    photos.mkdir()
    for seed in range(48):
        image(seed).save(photos / f"{seed}.png")
    (photos / "0.txt").write_text("A square.")
    inputs = processor(
        text=["<image>"] * 8, images=list(map(image, range(50, 58))), return_tensors="pt"
    )
    errors = []
    for name, calib in {"images": photos, "text": tiny.texts()}.items():
        made = compress.run(source, tmp_path / name, scheme="W3A16", calib=calib, seq_len=128)
        with torch.no_grad():
            found, expected = (
                AutoModelForImageTextToText.from_pretrained(path)(**inputs).logits
                for path in (made.path, source)
            )
        errors.append(tiny.relative_error(found, expected))
    assert errors[0] < 0.8 * errors[1]
    with pytest.raises(compress.CompressError, match="give --calib text for those"):
        compress.run(source, tmp_path / "target", target_bits=4, calib=photos)


def test_which_sources_are_of_images(tmp_path):
    image(0).save(tmp_path / "logo.PNG")
    assert has_images(tmp_path, None)
    assert has_images([{"Image": image(0), "text": "A square."}], None)
    (tmp_path / "manual.md").write_text("Words.")
    assert not any(has_images(each, None) for each in (tmp_path, ["text"], [{"text": "a"}], "a/b"))
