"""Whether the tensor engine can run a user's module, found out on two rows before training."""

from functools import lru_cache

import torch

from fl_dp.engines.tensor.by_row import ByRow
from fl_dp.models.custom import Wrapped, seeded
from fl_dp.streams import Streams


@lru_cache(8)
def follows(model: Wrapped) -> bool:
    """Unless the module draws at random, its gradients must also be those of the reference."""
    if not model.vectorised:
        return False
    with seeded(Streams(0), "constants"):
        weights = torch.tensor(model.initial(Streams(0)))
        rows, labels = torch.randn(2, 2, *model.shape), torch.tensor([[0, 1], [1, 0]])
        total = torch.zeros(2, model.size)
        try:
            by_row, dropouts = ByRow(model.module(), model.anatomy), model.anatomy.dropouts
            masks = [torch.ones(2, 2, *shape) for shape, _ in dropouts]
            gradients = by_row.gradients(weights.repeat(2, 1), rows.clone(), labels, masks)
            by_row.add(total, gradients, torch.ones(2, 2))
        except Exception:  # a module may raise anything; the terminal says which engine it gets
            return False
        if dropouts or model.anatomy.draws:
            return True
        parts = model.rows_apart.gradients(model.holding(weights), rows[1], labels[1])
    expected = torch.cat([part.sum(0).flatten() for part in parts])
    return bool((total[1] - expected).norm() <= 1e-3 * expected.norm())
