"""A slow secure sum, as real clients would run it. It shares no code with the engines.

In each step, every client samples its own rows, clips their gradients, adds its share of the
noise, rounds to integers, and adds masks that cancel in the sum modulo 2³².
"""

from itertools import combinations

import numpy as np

MODULUS, UNIT = 2**32, 2.0**-16


def masked(values, generator):
    """What each client sends. Each two of them agree on a mask, which one adds and one takes."""
    sent = np.round(np.array(values) / UNIT).astype(np.int64)
    assert abs(sent).sum(axis=0).max() < MODULUS / 2, "the sum could wrap"
    for first, second in combinations(range(len(sent)), 2):
        mask = generator.integers(MODULUS, size=sent.shape[1:])
        sent[first] += mask
        sent[second] -= mask
    return sent % MODULUS


def added_up(messages):
    return ((messages.sum(axis=0) + MODULUS // 2) % MODULUS - MODULUS // 2) * UNIT


def clipped_sum(weights, rows, clip_norm):
    """Of a softmax regression, whose weights are (classes, inputs and then the bias)."""
    total = np.zeros_like(weights)
    for features, label in zip(rows.features, rows.labels, strict=True):
        inputs = np.append(features, 1.0)
        chances = np.exp(weights @ inputs) / np.exp(weights @ inputs).sum()
        gradient = np.outer(chances - (np.arange(len(weights)) == label), inputs)
        total += gradient * min(1, clip_norm / np.linalg.norm(gradient))
    return total


def step(weights, batches, shares, clip_norm, lr, expected_rows, generator):
    """The next weights, from each client's batch and its share of the noise."""
    own = zip(batches, shares, strict=True)
    values = [clipped_sum(weights, rows, clip_norm) + share for rows, share in own]
    return weights - lr * added_up(masked(values, generator)) / expected_rows
