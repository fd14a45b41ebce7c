import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import backends

from fl_dp.arrays import upload
from fl_dp.engines.precision import full_precision

NEW = "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"
OLD = "cuda.matmul.allow_tf32", "cudnn.allow_tf32"
FLOAT32 = ["ieee"] * len(NEW) + [False, False, "highest"]


def flags():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "the old and new flags disagree"

    names = [*(f"{name}.fp32_precision" for name in NEW), *OLD]
    getters = [partial(attrgetter(name), backends) for name in names]
    return [*map(read, getters), read(torch.get_float32_matmul_precision)]


def set_flag(name, value):
    owner, _, flag = name.rpartition(".")
    setattr(attrgetter(owner)(backends) if owner else backends, flag, value)


@pytest.fixture(autouse=True)
def _as_in_a_new_program():
    def reset():
        torch.set_float32_matmul_precision("highest")
        backends.fp32_precision = backends.cudnn.fp32_precision = "none"
        for name in NEW:
            set_flag(f"{name}.fp32_precision", "none")
        backends.cudnn.allow_tf32 = True

    reset()
    yield
    reset()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cuda.matmul.allow_tf32": True},
        {"cudnn.allow_tf32": False},
        {"fp32_precision": "tf32"},
        {"cudnn.allow_tf32": False, "cudnn.fp32_precision": "tf32"},
        {"cudnn.allow_tf32": False, "cudnn.rnn.fp32_precision": "tf32"},
        {"cudnn.conv.fp32_precision": "ieee"},
        {"mkldnn.conv.fp32_precision": "bf16", "mkldnn.rnn.fp32_precision": "bf16"},
        {"cuda.matmul.allow_tf32": True, "mkldnn.matmul.fp32_precision": "bf16"},
    ],
    ids=str,
)
def test_every_operation_is_in_float32_inside_and_as_the_caller_had_it_afterwards(settings):
    for name, value in settings.items():
        set_flag(name, value)
    before = flags()
    with full_precision():
        assert flags() == FLOAT32
        with backends.cudnn.flags(enabled=False):  # as a user's module may; it reads an old flag
            pass
    assert flags() == before


def test_a_precision_that_was_inherited_is_inherited_afterwards():
    backends.fp32_precision = "tf32"
    with full_precision():
        pass
    assert backends.cuda.matmul.fp32_precision == "tf32"
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def test_a_thread_that_leaves_first_does_not_turn_tf32_on_for_another():
    backends.cuda.matmul.allow_tf32 = True
    before, entered, left = flags(), threading.Event(), threading.Event()

    def later():
        with full_precision():
            entered.set()
            assert left.wait(60)
            return flags()

    with ThreadPoolExecutor(1) as pool:
        with full_precision():
            found = pool.submit(later)
            assert entered.wait(60)
        left.set()
        assert found.result() == FLOAT32
    assert flags() == before


def test_an_upload_ignores_the_programs_default_device():
    with torch.device("meta"):
        assert upload(np.arange(3)[::-1], "cpu").tolist() == [2, 1, 0]
