"""The presets whose reports have sections of their own."""

from fl_dp.papers import amiri, published, pustozerova, remedies, states
from fl_dp.reporting.build import Paper

PAPERS: dict[str, Paper] = {
    "amiri2022": amiri.reproduce,
    "amiri2022_ablation": amiri.reproduce,
    "pustozerova2023": pustozerova.reproduce,
    "published": published.beside,
    "remedies": remedies.compare,
    "states": states.by_group,
}
