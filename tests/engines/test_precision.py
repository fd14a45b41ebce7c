import numpy as np
import pytest
import torch

from fl_dp.arrays import upload
from fl_dp.engines.precision import full_precision

MATMUL = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def _as_in_a_new_program():
    def reset():
        torch.set_float32_matmul_precision("highest")
        for flags in (torch.backends, MATMUL, torch.backends.mkldnn.matmul):
            flags.fp32_precision = "none"

    reset()
    yield
    reset()


def test_tf32_is_off_inside_by_either_of_pytorchs_flags_and_back_on_afterwards():
    MATMUL.allow_tf32 = True
    with full_precision(), torch.backends.cudnn.flags(enabled=False):
        assert (MATMUL.allow_tf32, MATMUL.fp32_precision) == (False, "ieee")
    assert MATMUL.allow_tf32


def test_a_precision_that_was_inherited_is_inherited_afterwards():
    torch.backends.fp32_precision = "tf32"
    with full_precision():
        assert MATMUL.fp32_precision == "ieee"
    assert MATMUL.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert MATMUL.fp32_precision == "ieee"


def test_an_upload_ignores_the_programs_default_device():
    with torch.device("meta"):
        assert upload(np.arange(3)[::-1], "cpu").tolist() == [2, 1, 0]
