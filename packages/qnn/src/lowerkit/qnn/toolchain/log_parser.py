"""Parsing cost metrics and rejection reasons from the log of Qualcomm's partitioner and compiler."""

import re

_SUPPORT_STATUS = re.compile(r"^\[QnnPartitioner\] (?P<operator>\S+) \| (?P<status>.*)$", re.MULTILINE)
_NATIVE_ERROR = re.compile(
    r"(?:^\[ERROR\] \[Qnn ExecuTorch\]:\s*(?:<E>)?|\[QNN Delegate Op Builder\]:)\s*(.+)", re.MULTILINE
)
# These follow every error, or also appear on success.
_UNINFORMATIVE_ERROR = re.compile(r"[vV]alidat(e|or|ion fail)|unexpected GraphHtpSettings|datatype set|Please check")
_UNDELEGATED_OPERATOR = re.compile(r"<EdgeOpOverload: (?P<operator>\w+\.\w+).* was not decomposed or delegated")
_NO_BUILDER = "the backend has no builder for this operator"
_REASON_BY_STATUS = {
    "Skipped": _NO_BUILDER,
    "No node visitor, unsupported": _NO_BUILDER,
    "Skipped, this op can be supported": _NO_BUILDER,
    "Skipped, unsupported dtype": "the HTP does not support its dtype",
    "Forced Fallback": "it is part of the sin or cos of a run-time position, which needs float32",
}


def parse_memory_traffic(log: str) -> dict[str, int]:
    """Return the bytes that one inference transfers between DDR and the HTP, summed over the delegates."""

    def sum_bytes(counter: str) -> int:
        return sum(map(int, re.findall(rf"\b{counter}_bytes=(\d+)", log)))

    read_bytes, write_bytes = sum_bytes("read_total"), sum_bytes("write_total")
    return {
        "ddr_bytes": read_bytes + write_bytes,
        "ddr_read_bytes": read_bytes,
        "ddr_write_bytes": write_bytes,
        "spill_bytes": sum_bytes("spill"),
        "fill_bytes": sum_bytes("fill"),
    }


def parse_rejection_reasons(log: str) -> dict[str, str]:
    """Return why the partitioner rejected each operator. The validator's errors precede the operator's status line."""
    reasons: dict[str, dict[str, None]] = {}
    start = 0
    for match in _SUPPORT_STATUS.finditer(log):
        status, validator_log = match["status"].split(", please")[0], log[start : match.start()]
        start = match.end()
        if status not in ("True", "Forced Passed"):
            validator_reason = f"the HTP rejects it: {_get_last_errors(validator_log)}".rstrip(": ")
            reason = validator_reason if status == "False" else _REASON_BY_STATUS.get(status, status)
            reasons.setdefault(match["operator"], {})[reason] = None
    return {operator: "; ".join(distinct_reasons) for operator, distinct_reasons in reasons.items()}


def explain_failure(message: str, log: str) -> str:
    """Combine the backend's exception `message` with the cause, which only `log` contains."""
    if "unknown custom config socModel" in log:
        return "this QNN SDK is incompatible with this ExecuTorch. Unset QNN_SDK_ROOT to use the wheel's SDK"
    if match := _UNDELEGATED_OPERATOR.search(message):
        operator = match["operator"]
        reasons = "; ".join(text for name, text in parse_rejection_reasons(log).items() if name.startswith(operator))
        return f"{operator} can run neither on the HTP nor on the CPU, since {reasons or 'the partitioner skipped it'}"
    return f"{message} {_get_last_errors(log)}".strip()


def _get_last_errors(log: str) -> str:
    """Return the last three distinct errors of the native libraries."""
    errors = dict.fromkeys(text.strip() for text in _NATIVE_ERROR.findall(log) if not _UNINFORMATIVE_ERROR.search(text))
    return " ".join(list(errors)[-3:])[:400]
