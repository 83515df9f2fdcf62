import subprocess
import sys

SCRIPT = """
import torch
from lowerkit import qnn
from lowerkit import cadence

program = torch.export.export(torch.nn.RMSNorm(8), (torch.ones(1, 2, 8),))
assert "aten.rms_norm" in qnn.prepare(program).graph_module.code
"""


def test_overloads_registered_by_cadence_do_not_affect_other_vendors():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
