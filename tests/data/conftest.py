"""Texts, images and tiny checkpoints, for the tests of encoders."""

import json

import numpy as np
import pandas as pd
import pytest

WORDS = ["the", "ward", "was", "quiet", "and", "all", "staff", "came", "to", "see", "me", "today"]


@pytest.fixture
def notes(small):
    """Synthetic notes, in which one word gives the label."""
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=600)
    texts = [" ".join([*generator.choice(WORDS, 6), ("awful", "lovely")[each]]) for each in labels]
    table = pd.DataFrame({"note": texts, "age": generator.integers(20, 80, 600), "hired": labels})
    table.loc[:5, "note"] = None
    table.to_csv("people.csv", index=False)
    return *(each for each in small if "model" not in each and "protected" not in each), "rounds=10"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a text model and an image model, both with random weights."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    folder, vocabulary = tmp_path_factory.mktemp("models"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    vocabulary += [*WORDS, "awful", "lovely"]
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    transformers.BertModel(transformers.BertConfig(vocab_size=30, **sizes)).save_pretrained(
        folder / "words"
    )
    transformers.BertTokenizer({w: i for i, w in enumerate(vocabulary)}).save_pretrained(
        folder / "words"
    )
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(folder / "pictures")
    about = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "pictures" / "preprocessor_config.json").write_text(json.dumps(about))
    return folder


@pytest.fixture
def pictures():
    """Synthetic images that are dark or light, with their labels."""
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=160)
    return (generator.integers(0, 100, (160, 12, 12)) + 150 * labels[:, None, None]).astype(
        "uint8"
    ), labels
