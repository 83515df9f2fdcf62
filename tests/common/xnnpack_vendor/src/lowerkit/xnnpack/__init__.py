"""A third-party vendor that uses only the public API of lowerkit.common."""

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from lowerkit.common import Capabilities, Compiled, Flow, Vendor, quantize_module


class Xnnpack(Vendor):
    name = "xnnpack"
    default_target = "cpu"
    targets = {"cpu": Capabilities("cpu")}  # noqa: RUF012

    def precisions(self, target):
        return ("8a8w", "fp32")

    def quantizer(self, job):
        return XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))

    def compile(self, programs, job):
        config = EdgeCompileConfig(_check_ir_validity=False)
        return Compiled(
            to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()], compile_config=config)
        )

    def stock(self, program, calibration, job):
        if job.context.quantized:
            module = quantize_module(program, self.quantizer(job), calibration)
            program = torch.export.export(module, next(iter(calibration)))
        return self.compile({"forward": program}, job)


VENDOR = Xnnpack()
prepare, lower = Flow(VENDOR).prepare, Flow(VENDOR).lower
