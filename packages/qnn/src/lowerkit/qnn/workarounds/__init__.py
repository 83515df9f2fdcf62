"""One rule for each defect of Qualcomm's backend or of the QNN SDK: a miscompilation, a crash or a hang.

Each rule declares the versions that it applies to with `affects`, and has a case in tests/qnn/test_workarounds.py.
"""
