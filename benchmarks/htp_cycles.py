"""The HTP compiler's cycle estimate, which exists for two chipsets and is available only through a profile handle.

The backend frees the handle after compiling, so a child process patches `QnnManager.Compile` to read it first.
"""

import ctypes
import re

from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.lowering.output_capture import capture_output
from lowerkit.qnn.toolchain.backend import qc_schema, qc_schema_serialize, utils

CHIPSET = "SA8255"
_CYCLES_EVENT = 2006
_TABLE_OFFSET = 40
_EVENTS, _SUB_EVENTS, _EVENT_DATA = 30, 31, 32
"""Indices into the function table of the QNN interface."""


class _Event(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_uint32),
        ("unit", ctypes.c_uint32),
        ("value", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
    )


def count_cycles(module, inputs) -> int:
    """Return the cycles of a quantized module in the stock flow, summed over its delegates."""
    return isolated("Counting HTP cycles", lambda: _compile_and_count_cycles(module, inputs))


def _compile_and_count_cycles(module, inputs):
    from executorch.backends.qualcomm.python.PyQnnManagerAdaptor import QnnManager

    [spec] = utils.generate_qnn_executorch_compiler_spec(
        qc_schema.QcomChipset[CHIPSET], utils.generate_htp_compiler_spec(use_fp16=False), profile_level=2
    )
    options = qc_schema_serialize.flatbuffer_to_option(spec.value)
    options.log_level = qc_schema.QnnExecuTorchLogLevel.kLogLevelInfo
    spec.value = qc_schema_serialize.option_to_flatbuffer(options)
    counts, original_compile = [], QnnManager.Compile

    def compile_and_record_cycles(*args):
        binary = original_compile(*args)
        counts.append(_sum_cycle_events(int(re.findall(r"QnnProfile_create (0x\w+)", log.text)[-1], 16), _EVENTS))
        return binary

    QnnManager.Compile = compile_and_record_cycles
    with capture_output(forward=False) as log:
        utils.to_edge_transform_and_lower_to_qnn(module, inputs, [spec])
    return sum(counts)


def _sum_cycle_events(handle, function_index):
    children, count, total = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_uint32(), 0
    _call_interface(function_index, handle, children, count)
    for child in children[: count.value]:
        event = _Event()
        _call_interface(_EVENT_DATA, child, event)
        total += event.value * (event.type == _CYCLES_EVENT) + _sum_cycle_events(child, _SUB_EVENTS)
    return total


def _call_interface(function_index, handle, *results):
    providers = ctypes.POINTER(ctypes.c_void_p)()
    ctypes.CDLL("libQnnHtp.so").QnnInterface_getProviders(ctypes.byref(providers), ctypes.byref(ctypes.c_uint32()))
    address = ctypes.cast(providers[0] + _TABLE_OFFSET, ctypes.POINTER(ctypes.c_void_p))[function_index]
    function = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, *[ctypes.c_void_p] * len(results))(address)
    function(handle, *map(ctypes.byref, results))
