"""The presets whose reports have sections of their own."""

from fl_dp.papers import amiri, pustozerova, remedies
from fl_dp.reporting.build import Paper

PAPERS: dict[str, Paper] = {
    "amiri2022": amiri.reproduce,
    "amiri2022_ablation": amiri.reproduce,
    "pustozerova2023": pustozerova.reproduce,
    "remedies": remedies.compare,
}
