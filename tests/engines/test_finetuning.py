"""Modules with a frozen base in the tensor engine, against plain autograd on one row at a time."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fl_dp.engines.tensor.support import obstacle
from fl_dp.models.attention import unfused_attention
from fl_dp.models.custom import Custom
from fl_dp.streams import Streams
from tests.builders import lane, synthetic
from tests.engines.engines import OnHost
from tests.engines.test_modules import Constrained, Hooked
from tests.models.test_rows_apart import Branching

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")
TOKENS = 6


def token_rows():
    """Rows of ids from 1 to 49. They have from 1 to 6 tokens, and zeros after those."""
    data, generator = synthetic(rows=12, features=TOKENS, classes=3), np.random.default_rng(0)
    lengths = 1 + np.arange(12) % TOKENS
    ids = generator.integers(1, 50, (12, TOKENS)) * (np.arange(TOKENS) < lengths[:, None])
    return replace(data, train=replace(data.train, features=ids.astype(np.float32)))


class Lora(nn.Module):
    """A small random transformer, whose inner layers are wide enough to count as large."""

    def __init__(self, out_features, family="bert", attention="sdpa", bias="none", dropout=0.0):
        super().__init__()
        transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
        sizes = {"hidden_size": 32, "intermediate_size": 2048, "vocab_size": 50, "pad_token_id": 0}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": dropout}
        config = transformers.AutoConfig.for_model(
            family, num_labels=out_features, initializer_range=0.1, **sizes, **rates
        )
        base = transformers.AutoModelForSequenceClassification.from_config(
            config, attn_implementation=attention
        )
        self.net = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, bias=bias))

    def forward(self, ids):
        return self.net(input_ids=ids, attention_mask=(ids != 0).long()).logits


def gradients_by_loop(model, weights, rows):
    module, gradients = model.module(), []
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    nn.utils.vector_to_parameters(torch.tensor(weights), parameters)
    for ids, label in zip(rows.features, rows.labels, strict=True):
        loss = functional.cross_entropy(module(torch.tensor(ids)[None]), torch.tensor([int(label)]))
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)]))
    return torch.stack(gradients).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{}, {"attention": "eager", "bias": "all"}, {"family": "llama"}], ids=str
)
def test_each_row_of_a_transformer_gets_the_gradient_of_a_slow_loop(arguments):
    model, data = Custom(Lora, arguments).build(TOKENS, 3), token_rows()
    assert obstacle(model) == ""
    engine = OnHost("modules cpu", data, model)
    starts = np.random.default_rng(1).normal(0, 0.2, (2, model.size)).astype(np.float32)
    expected = [gradients_by_loop(model, start, data.train) for start in starts]

    alone = [lane(starts[0], [row], rate=1.0, steps=1, lr=1.0) for row in range(12)]
    np.testing.assert_allclose(starts[0] - engine.train(alone), expected[0], atol=1e-4)

    norms = np.linalg.norm(expected, axis=2, keepdims=True)
    clip = float(np.median(norms))
    together = [lane(start, range(12), rate=1.0, steps=1, lr=12.0, clip=clip) for start in starts]
    clipped_sums = (expected * np.minimum(1, clip / norms)).sum(axis=1)
    np.testing.assert_allclose(starts - engine.train(together), clipped_sums, atol=3e-4)


@pytest.mark.slow
def test_dropout_in_attention_follows_the_lanes_streams_in_any_pack():
    model = Custom(Lora, {"dropout": 0.5}).build(TOKENS, 3)
    assert obstacle(model) == ""
    engine, start = OnHost("modules cpu", token_rows(), model), model.initial(Streams(0))
    lanes = [lane(start, range(12), rate=1.0, steps=1, streams=Streams(seed)) for seed in (0, 1)]
    together = engine.train(lanes)
    assert np.abs(together[0] - together[1]).max() > 1e-3
    np.testing.assert_allclose(engine.train(lanes[1:])[0], together[1], atol=1e-6)


SEEN = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])


@pytest.mark.parametrize(
    "options",
    [{}, {"attn_mask": SEEN}, {"attn_mask": 2 + SEEN.log()}, {"is_causal": True, "scale": 0.9}],
)
def test_unfused_attention_is_that_of_pytorch(options):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, heads, 3, 5, generator=generator) for heads in (4, 2, 2)]
    results = []
    for attend in (unfused_attention, functional.scaled_dot_product_attention):
        leaves = [x.clone().requires_grad_() for x in inputs]
        output = attend(*leaves, enable_gqa=True, **options)
        results.append((output, *torch.autograd.grad(output.square().sum(), leaves)))
    torch.testing.assert_close(*results)


class Watched(nn.Module):
    """It notes where in memory each of its copies finds the frozen weight."""

    storages = set()  # noqa: RUF012

    def __init__(self, i, o):
        super().__init__()
        self.base, self.head = nn.Linear(i, 9).requires_grad_(False), nn.Linear(9, o)

    def forward(self, rows):
        self.storages.add(self.base.weight.untyped_storage())  # which keeps the memory in use
        return self.head(self.base(rows).tanh())


def test_all_lanes_read_one_copy_of_the_frozen_weights():
    model = Custom(Watched, {}).build(TOKENS, 3)
    engine = OnHost("modules cpu", token_rows(), model)
    lanes = [lane(model.initial(Streams(seed)), range(12), clip=1.0) for seed in range(3)]
    Watched.storages.clear()
    for held_out in (True, False):
        engine.scores(engine.train(lanes), held_out)
    assert len({storage.data_ptr() for storage in Watched.storages}) == 1


class Counting(Watched):
    def __init__(self, i, o):
        super().__init__(i, o)
        self.calls = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, rows):
        self.calls.add_(1)
        return super().forward(rows)


def test_a_module_that_writes_to_a_frozen_weight_shares_none():
    model = Custom(Counting, {}).build(TOKENS, 3)
    before = deepcopy(model.module().state_dict())
    engine = OnHost("opacus cpu", token_rows(), model)
    trained = engine.train([lane(model.initial(Streams(0)), range(12), clip=1.0)])
    engine.scores(trained, True)
    torch.testing.assert_close(model.module().state_dict(), before)


class ScaledByFrequency(nn.Module):
    def __init__(self, i, o):
        super().__init__()
        self.table = nn.Embedding(9, o, scale_grad_by_freq=True)

    def forward(self, ids):
        return self.table(ids).mean(1)


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        (Branching, {}, ["reads a tensor's value", "(test_rows_apart.py, line "]),
        (Constrained, {}, ["changes its weights"]),
        (Counting, {}, ["changes its frozen weights"]),
        (Hooked, {"between": nn.Identity}, ["gradients on made-up rows"]),
        (ScaledByFrequency, {}, ["scale_grad_by_freq"]),
    ],
)
def test_a_module_that_cannot_be_followed_is_told_why(kind, arguments, words):
    reason = obstacle(Custom(kind, arguments).build(12, 3))
    assert all(part in reason for part in words), reason
