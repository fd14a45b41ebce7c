"""Which networks the fused kernel can run. A dry run asks this, so it imports no compiler."""

from fl_dp.models.dense import Network


def fuses_on_gpu(network: Network) -> bool:
    """Whether the Triton kernel can keep all of the layers' outputs for a tile in registers."""
    units = network.sizes[1:]
    return len(units) <= 3 and max(units) <= (128 if len(units) == 1 else 64)
