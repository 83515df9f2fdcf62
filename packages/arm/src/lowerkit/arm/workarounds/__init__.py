"""One rule or pass for each defect of Arm's toolchain. `releases.py` lists the affected ExecuTorch releases."""
