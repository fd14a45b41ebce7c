"""Fixed, public encoders that turn a text or an image into a vector of length 1.

A row's vector depends on that row alone, and an empty cell gives zeros. An encoder is described by
a dict: its `kind` (hashed, text or image), its `width` or its model's `name` and `revision`, and
the `version` of the rules by which it reads a cell. One that was stored without that has version 1.

The kind `tokens` gives a text's token ids in place of a vector. There are always `length` of them,
and an empty cell is read as an empty text.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fl_dp.data.encoding import pictures, pretrained, words
from fl_dp.data.encoding.sparse import Features, RaggedRows

# Version 2 finds words in every script, gives a text its `prefix`, shows transparent and 16-bit
# images as they are, and does without a pooler that the checkpoint lacks.
VERSION = 2

_PROBE_TEXT = "The Café's 2 clinics were quiet; बहुत अच्छा, 很好。"
_ELONGATED = 1.1  # an image whose sides differ by less loses little to a square crop
_LOADERS: dict[str, Callable[[str, str], Any]] = {
    "text": pretrained.text_model,
    "image": pretrained.image_model,
    "tokens": pretrained.tokenizer,
}


def encode(
    encoder: dict[str, Any], items: Sequence[Any], unreadable: list[str] | None = None
) -> Features:
    """Return the items' vectors as (items, width) in float32, which are ragged for hashed words.

    An item is a text, or an image's path or array. An image that cannot be read is an error, unless
    there is a list `unreadable`. The reason is then added to that, and the image counts as empty.
    """
    if encoder["kind"] == "hashed":
        return RaggedRows.of(words.hashed(items, encoder["width"], _version(encoder)))
    if encoder["kind"] == "tokens":
        return _model(encoder).ids([encoder["prefix"] + text for text in items], encoder["length"])
    filled = {place: item for place, item in enumerate(items) if len(item)}
    if encoder["kind"] == "text":
        by_place = _of_texts(encoder, filled)
    else:
        by_place = _of_images(encoder, filled, unreadable)
    width = len(next(iter(by_place.values())) if by_place else probe(encoder))
    vectors = np.zeros((len(items), width), np.float32)
    for place, vector in by_place.items():
        vectors[place] = vector
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


def probe(encoder: dict[str, Any]) -> np.ndarray:
    """Return the vector of a fixed text or image, by which a change of the encoder shows."""
    if encoder["kind"] == "tokens":  # one text would miss most changes of the vocabulary
        return np.append(encode(encoder, [_PROBE_TEXT]), _model(encoder).checksum)
    if encoder["kind"] != "image":
        return np.asarray(encode(encoder, [_PROBE_TEXT]))[0]
    down, across = np.mgrid[0:1:224j, 0:1:256j]
    waves = np.stack([9 * down, 13 * across, 21 * down * across], axis=2)
    colours = (1 + np.sin(waves)) / 2
    return np.asarray(encode(encoder | {"pixel_range": None}, [colours]))[0]


def largest_id(encoder: dict[str, Any]) -> int:
    """Return the largest id that an encoder of the kind `tokens` can give."""
    return _model(encoder).largest_id


def differs_from_version_1(encoder: dict[str, Any], items: Sequence[Any]) -> bool:
    """Whether version 1 of the encoder would give any of these items another vector."""
    if encoder["kind"] == "hashed":
        others = (text for text in items if not text.isascii())
        return any(set(words.words_in(text)) != set(words.plain_words(text)) for text in others)
    if encoder["kind"] in ("text", "tokens"):
        return bool(encoder["prefix"])
    paths = (item for item in items if isinstance(item, str) and item)
    return bool(_model(encoder).missing) or any(map(pictures.differs_from_version_1, paths))


def about_cuts(encoder: dict[str, Any], items: Sequence[Any]) -> str:
    """Say how many of the items the encoder reads only a part of. It is empty if there are none."""
    if encoder["kind"] == "text":
        model = _model(encoder)
        if count := sum(model.cuts(encoder["prefix"] + text) for text in items):
            return (
                f"{count:,} text(s) are read only up to the encoder's {model.most_tokens:,} "
                "tokens; encoder=hashed reads all of a text"
            )
    elif encoder["kind"] == "tokens":
        model, length = _model(encoder), encoder["length"]
        if count := sum(model.cuts(encoder["prefix"] + text, length) for text in items):
            return f"{count:,} text(s) are read only up to encoder.length={length} tokens"
    elif encoder["kind"] == "image" and not encoder["size"] and _model(encoder).crops():
        count = sum(pictures.elongation(item) > _ELONGATED for item in items if len(item))
        if count:
            return (
                f"{count:,} wide or tall image(s) lose their sides, since the encoder crops a "
                "square; encoder.image_size=224 scales the whole image instead"
            )
    return ""


def _version(encoder: dict[str, Any]) -> int:
    return encoder.get("version", 1)


def _model(encoder: dict[str, Any]) -> Any:
    return _LOADERS[encoder["kind"]](encoder.get("folder") or encoder["name"], encoder["revision"])


def _of_texts(encoder: dict[str, Any], texts: dict[int, str]) -> dict[int, np.ndarray]:
    if not texts:
        return {}
    vectors = _model(encoder).vectors(list(texts.values()), encoder.get("prefix", ""))
    return dict(zip(texts, vectors, strict=True))


def _of_images(
    encoder: dict[str, Any], images: dict[int, Any], unreadable: list[str] | None
) -> dict[int, np.ndarray]:
    model, places = _model(encoder), list(images)
    by_place: dict[int, np.ndarray] = {}
    for first in range(0, len(places), pretrained.BATCH):
        prepared = {}
        for place in places[first : first + pretrained.BATCH]:
            try:
                picture = _picture(encoder, images[place])
            except pictures.UnreadableImageError as error:
                if unreadable is None:
                    raise
                unreadable.append(str(error))
            else:
                prepared[place] = model.prepare(picture, encoder["size"])
        if prepared:
            vectors = model.vectors(list(prepared.values()), needs_pooler=_version(encoder) == 1)
            by_place.update(zip(prepared, vectors, strict=True))
    return by_place


def _picture(encoder: dict[str, Any], image: Any) -> Any:
    picture = pictures.picture(image, _version(encoder), encoder.get("pixel_range"))
    if _version(encoder) > 1 and not encoder["size"]:
        pictures.require_moderate_shape(image, picture.size)
    return picture
