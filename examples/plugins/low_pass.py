"""DOPPLER (Zhang et al. 2024): a low-pass filter on each client's noisy gradients.

This is the filter of the first order. Its state lasts from one round to the next.
"""

from dataclasses import dataclass, replace

import numpy as np

from fl_dp.extend import Algorithm, ClientOptimizer


@dataclass(frozen=True)
class LowPass(Algorithm, ClientOptimizer):
    feedback: float  # the weight of the last output; the last two gradients share the rest

    def configure(self, parts):
        return replace(parts, client_optimizer=self)

    def init(self, weights):
        return {"input": np.zeros(weights), "output": np.zeros(weights), "one": 0, "gain": 0}

    def filter(self, value, last_input, last_output):
        return self.feedback * last_output + (1 - self.feedback) * (value + last_input) / 2

    def apply(self, gradient, step, memory):
        output = self.filter(gradient, memory["input"], memory["output"])
        # The same filter on a constant 1 shows how far the first outputs fall short.
        gain = self.filter(1, memory["one"], memory["gain"])
        return output / gain, {"input": gradient, "output": output, "one": 1, "gain": gain}
