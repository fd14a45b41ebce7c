"""Pretrained models and tokenizers, loaded without any code that comes with a checkpoint.

Transformers draws at random each weight that a checkpoint lacks, anew at every load. Such weights
are set to NaN here, so that an output which depends on one is noticed, and never used.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from fl_dp.errors import FlDpError

BATCH = 32
_MOST_SPECIAL_TOKENS = 16  # that a tokenizer adds to a text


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


class TextModel:
    """A model that sentence-transformers can load."""

    def __init__(self, name: str, revision: str | None) -> None:
        load = library("sentence_transformers").SentenceTransformer
        self.missing: list[str] = []  # the weights that the checkpoint lacks
        with _quietly():
            self._model = load(name, revision=revision, trust_remote_code=False).float()
            if (transformer := getattr(self._model[0], "auto_model", None)) is not None:
                # Only Transformers' own loader tells which weights it did not find.
                _, report = type(transformer).from_pretrained(
                    name,
                    revision=revision,
                    subfolder=_folder_of_first_module(name, revision),
                    config=transformer.config,
                    output_loading_info=True,
                    trust_remote_code=False,
                )
                self.missing = _spoil(transformer, report)

    @property
    def most_tokens(self) -> float:
        """The number of tokens after which the rest of a text is cut off."""
        return self._model.max_seq_length or np.inf

    def vectors(self, texts: list[str], prefix: str) -> np.ndarray:
        """Encode texts as (texts, width), each with the prefix before it."""
        vectors = self._model.encode(
            texts, prompt=prefix or None, batch_size=BATCH, show_progress_bar=False
        )
        return _finite(vectors, self.missing)

    def cuts(self, text: str) -> bool:
        """Whether a text, with its prefix, has more tokens than the model reads."""
        if len(text.encode()) + _MOST_SPECIAL_TOKENS <= self.most_tokens:  # a token has a byte
            return False
        tokens = self._model.tokenizer(text, truncation=False, verbose=False)["input_ids"]
        return len(tokens) > self.most_tokens


class ImageModel:
    """A model that Transformers can load, with its preparation of a picture."""

    def __init__(self, name: str, revision: str | None) -> None:
        import torch

        transformers = library("transformers")
        options = {"revision": revision, "trust_remote_code": False}
        with _quietly():
            load = transformers.AutoModel.from_pretrained
            model, report = load(name, output_loading_info=True, **options)
            self._processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
        self.missing = _spoil(model, report)
        self._model = model.float().eval().to("cuda" if torch.cuda.is_available() else "cpu")

    def prepare(self, picture: Any, side: int | None) -> dict[str, Any]:
        """Return the model's inputs for one picture. With `side`, all of it is scaled to that."""
        if not side:
            return dict(self._processor([picture], return_tensors="pt"))
        scaled = picture.resize((side, side))
        as_it_is = {"do_resize": False, "do_center_crop": False}
        return dict(self._processor([scaled], return_tensors="pt", **as_it_is))

    def crops(self) -> bool:
        """Whether the model's own preparation drops the sides of a wide picture."""
        from PIL import Image

        black, framed = Image.new("RGB", (400, 100)), Image.new("RGB", (400, 100), "white")
        framed.paste("black", (40, 0, 360, 100))
        first, second = (self.prepare(wide, None)["pixel_values"] for wide in (black, framed))
        return bool(first.equal(second))

    def vectors(self, prepared: Sequence[dict[str, Any]], needs_pooler: bool) -> np.ndarray:
        """Encode prepared pictures as (pictures, width).

        A vector is the pooler's output, or the mean of the last layer if the checkpoint has no
        pooler. With `needs_pooler`, a checkpoint that lacks the model's pooler is refused.
        """
        import torch

        if len({inputs["pixel_values"].shape for inputs in prepared}) > 1:
            # Padding them to one size would make a picture's vector depend on the others.
            return np.concatenate([self.vectors([inputs], needs_pooler) for inputs in prepared])
        batch = {key: torch.cat([inputs[key] for inputs in prepared]) for key in prepared[0]}
        with torch.no_grad():
            out = self._model(**{key: value.to(self._model.device) for key, value in batch.items()})
        pooled = getattr(out, "pooler_output", None)
        if pooled is not None and self.missing and pooled.isnan().any():
            if needs_pooler:
                raise FlDpError(
                    "its checkpoint has no pooler, so this model was trained on random weights "
                    "that are lost. Train it again"
                )
            pooled = None
        vectors = out.last_hidden_state.mean(1) if pooled is None else pooled
        return _finite(vectors.flatten(1).cpu().numpy(), self.missing)


class Tokenizer:
    """A tokenizer that Transformers can load. Without a padding token, it pads with that of a
    text's end."""

    def __init__(self, name: str, revision: str | None) -> None:
        load = library("transformers").AutoTokenizer.from_pretrained
        # A text that spells out a special token, as in "[PAD]", is read as ordinary words.
        self._tokenizer = load(
            name, revision=revision, trust_remote_code=False, split_special_tokens=True
        )
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        vocabulary = self._tokenizer.get_vocab()
        if vocabulary.keys() <= set(self._tokenizer.all_special_tokens):
            raise FlDpError("it has no tokenizer's vocabulary. Save one there with save_pretrained")
        self.largest_id = max(vocabulary.values())
        # Of 24 bits, so that float32 holds it exactly.
        self.checksum = zlib.crc32(json.dumps(vocabulary, sort_keys=True).encode()) % 2**24

    def ids(self, texts: Sequence[str], length: int) -> np.ndarray:
        """Return each text's ids, cut or padded to `length`, as (texts, length) in float32."""
        ids = np.zeros((len(texts), length), np.float32)
        for place, text in enumerate(texts):
            ids[place] = self._ids(text, padding="max_length", truncation=True, max_length=length)
        return ids

    def cuts(self, text: str, length: int) -> bool:
        """Whether a text has more than `length` tokens."""
        return len(self._ids(text, truncation=True, max_length=length + 1)) > length

    def _ids(self, text: str, **options: Any) -> list[int]:
        valid = text.encode(errors="replace").decode()  # half of a surrogate pair would be an error
        return self._tokenizer(valid, **options)["input_ids"]


text_model, image_model, tokenizer = cache(TextModel), cache(ImageModel), cache(Tokenizer)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back Transformers' warning that missing weights were drawn at random."""
    logging = library("transformers.utils.logging")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _folder_of_first_module(name: str, revision: str | None) -> str:
    """Return the folder within a checkpoint in which sentence-transformers finds its weights."""
    try:
        file = library("transformers.utils").cached_file(name, "modules.json", revision=revision)
    except OSError:
        file = None
    return json.loads(Path(file).read_bytes())[0]["path"] if file else ""


def _spoil(model: Any, report: dict[str, Any]) -> list[str]:
    """Set the weights that a load's report calls missing to NaN, and return their names."""
    weights = model.state_dict()
    missing = sorted(
        key for key in report["missing_keys"] if key in weights and weights[key].is_floating_point()
    )
    for key in missing:
        weights[key].fill_(np.nan)
    return missing


def _finite(vectors: np.ndarray, missing: list[str]) -> np.ndarray:
    if missing and np.isnan(vectors).any():
        raise FlDpError(
            f"its checkpoint lacks {len(missing):,} of the model's weights, such as {missing[0]}. "
            "Name a whole one in encoder.name"
        )
    return vectors
