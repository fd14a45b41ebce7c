"""Top-k with error feedback (Stich et al. 2018): a client sends the largest parts of its update.

What it leaves out is added to its next update. All of this follows the noise, so ε stands.
"""

from dataclasses import dataclass, replace

import numpy as np

from fl_dp.extend import Algorithm, Postprocessor, sort


@dataclass(frozen=True)
class TopK(Algorithm, Postprocessor):
    share: float  # of the weights, which a client sends

    def configure(self, parts):
        return replace(parts, postprocessors=(*parts.postprocessors, self))

    def init(self, weights):
        return {"error": np.zeros(weights)}

    def apply(self, models, round, memory):
        updates = models - round.weights + memory["error"]
        k = max(int(self.share * updates.shape[1]), 1)
        least = sort(abs(updates))[:, -k, None]
        sparse = updates * (abs(updates) >= least)
        return round.weights + sparse, {"error": updates - sparse}

    def bytes(self, sent, round):
        return 8 * (sent != round.weights).sum(axis=1)  # four for an index, and four for a value

    def metrics(self, memory):
        return {"communication/error_norm": ((memory["error"] ** 2).sum(axis=1) ** 0.5).mean()}
