"""`python -m benchmarks [SECTION ...]` measures each section, prints it, and writes it into docs/benchmarks.md."""

import argparse
import logging

import torch

from . import costs, models, passes
from .results import publish_section

SECTIONS = {
    "accuracy": models.measure_pretrained_accuracy,
    "coverage": models.measure_operator_coverage,
    "architectures": models.measure_architecture_coverage,
    "qualcomm": costs.measure_qualcomm_costs,
    "arm": costs.measure_arm_costs,
    "cadence": costs.measure_cadence_costs,
    "lowering": models.measure_lowering_time,
    "passes": passes.measure_pass_times,
    "scaling": passes.measure_scaling,
    "pretrained": models.measure_pretrained_models,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
names = parser.parse_args().sections or list(SECTIONS)
if unknown := set(names) - SECTIONS.keys():
    parser.error(f"unknown section: {', '.join(unknown)}. Choose from: {', '.join(SECTIONS)}")
logging.disable(logging.WARNING)
torch.set_num_threads(1)
for name in names:
    section = SECTIONS[name]()
    print(f"\n## {name}\n\n{section}", flush=True)
    publish_section(name, section)
