"""The `encoder` group: which fixed encoder reads a text or an image."""

import hashlib
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from fl_dp.data.encoding.embedding import latest_revision
from fl_dp.data.encoding.encoders import VERSION
from fl_dp.errors import require

# Both are small enough for a CPU, have permissive licences, and rank high for their size.
_TEXT = "intfloat/e5-small-v2", "ffb93f3bd4047442299a41ebb6fa998a38507c52"
_IMAGE = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
# The model card of e5 asks for this prefix wherever its vectors serve as features.
_E5, _E5_PREFIX = re.compile(r"(.*/)?(multilingual-)?e5-(small|base|large)(-v2)?"), "query: "


@dataclass(frozen=True)
class Encoder:
    """The default encoders: a text's words are hashed, and images take a pretrained model."""

    model: str | None = None  # `encoder.name`: the text's model if that has one, else the images'
    revision: str | None = None  # of that model on the hub
    image_model: str | None = None  # the images' model, where `model` is the text's
    image_size: int | None = None  # in pixels, in place of the model's own preparation
    width: int = 4096  # of hashed words
    # What a pretrained model reads before each text. None is "query: " for e5, and else nothing.
    prefix: str | None = field(default=None, metadata={"neutral": True})
    # The values of black and of white, in arrays and in files of more than 8 bits.
    pixel_range: tuple[float, float] | None = field(default=None, metadata={"neutral": True})

    pretrained: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(16 <= self.width <= 16_384, "encoder.width", self.width, "give 16 to 16,384.")
        size, advice = self.image_size, "give 16 to 2,048 pixels, or null."
        require(size is None or 16 <= size <= 2048, "encoder.image_size", size, advice)
        black, white = self.pixel_range or (0, 1)
        advice = "give the values of black and of white, as [0,4095]."
        rises = -math.inf < black < white < math.inf
        require(rises, "encoder.pixel_range", f"[{black:g},{white:g}]", advice)

    def of_text(self) -> dict[str, Any]:
        """Describe the encoder of texts, as `encoders.encode` takes it."""
        if not self.pretrained:
            advice = "it is for encoder=pretrained."
            require(self.prefix is None, "encoder.prefix", self.prefix, advice)
            return {"kind": "hashed", "width": self.width, "version": VERSION}
        model, prefix = _named(self.model, self.revision, _TEXT), self.prefix
        if prefix is None:
            prefix = _E5_PREFIX if _E5.fullmatch(model["name"]) else ""
        return {"kind": "text", **model, "prefix": prefix, "version": VERSION}

    def of_images(self, beside_text: bool) -> dict[str, Any]:
        """Describe the encoder of images. If pretrained text is encoded too, `model` names the
        text's."""
        apart = self.image_model or (beside_text and self.pretrained)
        named = (self.image_model, None) if apart else (self.model, self.revision)
        return {
            "kind": "image",
            **_named(*named, _IMAGE),
            "size": self.image_size,
            "pixel_range": self.pixel_range and list(self.pixel_range),
            "version": VERSION,
        }


@dataclass(frozen=True)
class Pretrained(Encoder):
    """Texts take a pretrained model too."""

    pretrained: ClassVar[bool] = True


@dataclass(frozen=True)
class Tokens(Pretrained):
    """Texts become the ids of a model's tokenizer, for a module that has that model inside."""

    length: int = 128  # every text is cut or padded to so many tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(4 <= self.length <= 32_768, "encoder.length", self.length, "give 4 to 32,768.")

    def of_text(self) -> dict[str, Any]:
        advice = "name the model whose tokenizer encoder=tokens is to use, on the hub or a folder."
        require(self.model, "encoder.name", "null", advice)
        return super().of_text() | {"kind": "tokens", "length": self.length}


def _named(name: str | None, revision: str | None, usual: tuple[str, str]) -> dict[str, Any]:
    """Describe a model by its name and a revision that stands for its content."""
    if name in (None, usual[0]):
        return {"name": usual[0], "revision": revision or usual[1]}
    if (folder := Path(str(name)).expanduser()).is_dir():
        content = hashlib.sha256()
        for file in sorted(folder.rglob("*")):
            if file.is_file() and not any(
                p.startswith(".") for p in file.relative_to(folder).parts
            ):
                with file.open("rb") as stream:
                    content.update(hashlib.file_digest(stream, "sha256").digest())
        folder = folder.resolve()
        return {"name": folder.name, "revision": content.hexdigest()[:16], "folder": str(folder)}
    return {"name": name, "revision": revision or latest_revision(str(name))}
