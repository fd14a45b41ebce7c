"""Where the classes that earlier releases' YAML files named are now."""

_MOVED = {
    "fl_dp.privacy.audit.base.": "fl_dp.federated.audit.",
    "fl_dp.privacy.audit.": "fl_dp.audits.",
    "fl_dp.privacy.mechanisms.base.Mechanism": "fl_dp.federated.mechanism.PrivacyMechanism",
    "fl_dp.privacy.mechanisms.": "fl_dp.methods.",
    "fl_dp.training.algorithms.fedavg.FedAvg": "fl_dp.federated.algorithm.Algorithm",
    "fl_dp.training.algorithms.": "fl_dp.methods.",
    "fl_dp.training.models.": "fl_dp.models.dense.",
}


def current_path(target: str) -> str:
    for old, new in _MOVED.items():
        if target.startswith(old):
            return new + target.removeprefix(old)
    return target
