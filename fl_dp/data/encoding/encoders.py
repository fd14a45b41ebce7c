"""Fixed, public encoders that turn a text or an image into a vector of length 1.

A row's vector depends on that row alone, and an empty cell gives zeros. An encoder is described by
a dict: its `kind` (hashed, text or image), and its `width`, or its model's `name` and `revision`.
"""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

_BATCH = 32


def encode(encoder: dict[str, Any], items: Sequence[Any]) -> np.ndarray:
    """Return the items' vectors as (items, width) in float32. An item is a text, or an image's path
    or array."""
    filled = [place for place, item in enumerate(items) if len(item)]
    encode_filled = {"hashed": _hashed, "text": _of_texts, "image": _of_images}[encoder["kind"]]
    # If all the items are empty, this one is encoded to learn the vectors' width.
    blank: Any = np.zeros((8, 8)) if encoder["kind"] == "image" else ""
    encoded = encode_filled(encoder, [items[place] for place in filled] or [blank])[: len(filled)]
    vectors = np.zeros((len(items), encoded.shape[1]), np.float32)
    vectors[filled] = encoded / np.linalg.norm(encoded, axis=1, keepdims=True).clip(min=1e-12)
    return vectors


def _hashed(encoder: dict[str, Any], texts: list[str]) -> np.ndarray:
    """Mark the words that occur in each text. Several words may share a place."""
    from sklearn.feature_extraction.text import HashingVectorizer

    words = HashingVectorizer(n_features=encoder["width"], binary=True, norm=None, dtype=np.float32)
    return words.transform(texts).toarray()


def _of_texts(encoder: dict[str, Any], texts: list[str]) -> np.ndarray:
    model = _text_model(encoder.get("folder") or encoder["name"], encoder["revision"])
    return model.encode(texts, batch_size=_BATCH, show_progress_bar=False)


def _of_images(encoder: dict[str, Any], images: list[Any]) -> np.ndarray:
    import torch

    prepare, model = _image_model(encoder.get("folder") or encoder["name"], encoder["revision"])
    side = encoder["size"]
    parts = []
    for first in range(0, len(images), _BATCH):
        pictures = [_picture(image) for image in images[first : first + _BATCH]]
        if side:
            pictures = [picture.resize((side, side)) for picture in pictures]
        unchanged = {"do_resize": False, "do_center_crop": False} if side else {}
        with torch.no_grad():
            out = model(**prepare(pictures, return_tensors="pt", **unchanged).to(model.device))
        pooled = getattr(out, "pooler_output", None)
        parts.append((out.last_hidden_state.mean(1) if pooled is None else pooled).flatten(1).cpu())
    return torch.cat(parts).float().numpy()


def _picture(image: Any) -> Any:
    """Return a path or an array as an RGB picture. An array has its channels first or last, and
    values from 0 to 1, or else to 255."""
    from PIL import Image, ImageOps

    if isinstance(image, str):
        with Image.open(image) as file:
            if file.mode.startswith(("I", "F")):  # more than 8 bits, which `convert` would cut off
                pixels = np.asarray(file, float)
                return _picture((pixels - pixels.min()) / (np.ptp(pixels) or 1))
            return ImageOps.exif_transpose(file).convert("RGB")
    if image.ndim == 3 and image.shape[0] in (1, 3):
        image = image.transpose(1, 2, 0)
    image = image.reshape(*image.shape[:2], -1)
    if image.shape[2] not in (1, 3) or image.min() < -1e-3 or image.max() > 255.01:
        raise ValueError("an image needs 1 or 3 channels, and values from 0 to 1 or from 0 to 255")
    pixels = np.round(image * (255 if image.max() <= 1 else 1)).astype(np.uint8)
    return Image.fromarray(np.repeat(pixels, 3 // image.shape[2], axis=2))


def library(name: str) -> Any:
    """Import a library that pretrained encoders need, or say how to install it."""
    try:
        module, logging = import_module(name), import_module("transformers.utils.logging")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"a pretrained encoder needs {name}, which comes with the extra fl-dp[encoders]"
        ) from error
    logging.disable_progress_bar()
    return module


@cache
def _text_model(name: str, revision: str | None) -> Any:
    return library("sentence_transformers").SentenceTransformer(name, revision=revision)


@cache
def _image_model(name: str, revision: str | None) -> tuple[Any, Any]:
    import torch

    transformers = library("transformers")
    model = transformers.AutoModel.from_pretrained(name, revision=revision).eval()
    prepare = transformers.AutoImageProcessor.from_pretrained(name, revision=revision)
    return prepare, model.to("cuda" if torch.cuda.is_available() else "cpu")
