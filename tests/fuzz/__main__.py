"""The long fuzzing run. It fails on a mismatch, on too many discards, and on a rule that never fires."""

import argparse
import collections
import concurrent.futures
import dataclasses
import faulthandler
import gc
import importlib
import logging
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings

import torch

from lowerkit.common.cli.listing import list_passes
from lowerkit.common.quantization.preconditioning import PRECONDITIONING_PASSES
from tests.fuzz.generator import generate_masked_attention_program, generate_program
from tests.fuzz.oracles import DifferentialTest
from tests.fuzz.quantized import QUANTIZED_PRODUCTIONS, generate_kernel_limit_case
from tests.fuzz.runner import Check, FuzzResult, create_prepare_checks
from tests.fuzz.settings import CADENCE_TARGETS, CONFIGURATIONS

TIMEOUT_SECONDS = 120
CHUNK_SIZES = {"eager": 250, "levels": 20, "edge": 20, "qnn": 20, "arm": 20, "masks": 4}
"""Programs per process, for each mode. A process slows down after many exports."""
SIMULATED_VENDORS = ("qnn", "arm")

UNREACHABLE_RULES = {
    *(rule.name for graph_pass in PRECONDITIONING_PASSES for rule in graph_pass.rules),
    "convert_blockwise_linear_to_conv",
    "convert_spatial_mean_to_depthwise_conv",
}
"""They require outlier channels, 4-bit weights or larger tensors than generated programs have, and have own tests."""


def import_vendor(name):
    return importlib.import_module(f"lowerkit.{name}")


def create_checks(mode, chunk_index, vendor_names):
    """Return the checks of one chunk. Consecutive chunks rotate through the targets and precisions."""
    if mode == "eager":
        checks = [create_prepare_checks(import_vendor(name), chunk_index // 5) for name in vendor_names]
        return [vendor_checks[chunk_index % len(vendor_checks)] for vendor_checks in checks]
    if mode in ("levels", "edge"):
        target = CADENCE_TARGETS[chunk_index % len(CADENCE_TARGETS)]
        precision = "fp32" if chunk_index // len(CADENCE_TARGETS) % 3 == 1 else "8a8w"
        option_sets = [{"opt_level": level} for level in range(5)]
        if mode == "edge":
            option_sets.append({"opt_level": 4, "enable": "ReplaceConvolutionsByIm2Row"})
        method = DifferentialTest.check_edge if mode == "edge" else DifferentialTest.check_lower
        return [Check(method, import_vendor("cadence"), target, precision, **options) for options in option_sets]
    method = DifferentialTest.check_mask_isolation if mode == "masks" else DifferentialTest.check_lower
    names = [name for name in SIMULATED_VENDORS if name in vendor_names] if mode == "masks" else [mode]
    return [
        Check(method, import_vendor(name), *CONFIGURATIONS[name][chunk_index % len(CONFIGURATIONS[name])])
        for name in names
    ]


def generate_mode_program(mode, seed, precision):
    if mode == "eager":
        return generate_program(seed)
    if mode == "masks":
        return generate_masked_attention_program(seed)
    is_float = precision == "fp32"
    productions = QUANTIZED_PRODUCTIONS if mode == "edge" and not is_float else None
    extra_productions = [generate_kernel_limit_case] * 8 * (mode in ("levels", "edge"))
    generated = generate_program(seed, None if is_float else False, productions, extra_productions)
    return dataclasses.replace(generated, is_dynamic=False)  # `lower` requires static shapes.


def raise_timeout(*_):
    raise TimeoutError(f"no result after {TIMEOUT_SECONDS} s")


def run_chunk(mode, chunk_index, program_count, base_seed, vendor_names):
    gc.freeze()
    faulthandler.enable()
    signal.signal(signal.SIGALRM, raise_timeout)
    checks, result = create_checks(mode, chunk_index, vendor_names), FuzzResult()
    for index in range(program_count):
        signal.alarm(TIMEOUT_SECONDS)
        seed = f"{base_seed} {mode} {chunk_index} {index}"
        result.run_checks(generate_mode_program(mode, seed, checks[0].precision), checks)
    return result


def run_chunk_in_subprocess(chunk):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        try:
            return executor.submit(run_chunk, *chunk).result()
        except concurrent.futures.BrokenExecutor:
            return FuzzResult(failures=[("a process crashed", f"in chunk {chunk}")])


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", type=int, default=20000, help="programs for each vendor's prepare")
    parser.add_argument("--levels", type=int, default=480, help="programs for all Cadence optimization levels")
    parser.add_argument("--edge", type=int, default=240, help="Edge programs for Cadence's passes, mostly quantized")
    parser.add_argument("--simulated", type=int, default=300, help="programs for each of the HTP and TOSA simulators")
    parser.add_argument("--masks", type=int, default=60, help="masked attention programs for both simulators")
    parser.add_argument("--vendors", nargs="+", choices=list(CONFIGURATIONS), default=list(CONFIGURATIONS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    return parser.parse_args()


def create_chunks(options):
    counts = {"eager": options.eager}
    if "cadence" in options.vendors:
        counts |= {"levels": options.levels, "edge": options.edge}
    for name in SIMULATED_VENDORS:
        if name in options.vendors:
            counts |= {name: options.simulated, "masks": options.masks}
    return [
        (mode, chunk_index, min(CHUNK_SIZES[mode], count - start), options.seed, options.vendors)
        for mode, count in counts.items()
        for chunk_index, start in enumerate(range(0, count, CHUNK_SIZES[mode]))
    ]


def main():
    options = parse_arguments()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    vendors = [import_vendor(name).VENDOR for name in options.vendors]
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))  # Runs torch's lazy imports once, before the forks.

    chunks, results = create_chunks(options), collections.defaultdict(FuzzResult)
    shortest_sources, start_time = {}, time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as executor:
        for (mode, *_), result in zip(chunks, executor.map(run_chunk_in_subprocess, chunks)):
            results[mode].merge(result)
            for message, source in result.failures:
                signature = re.sub(r"[\d.]+|after \{.*", "", message)[:110]
                if signature not in shortest_sources or len(source) < len(shortest_sources[signature]):
                    shortest_sources[signature] = source
                    print(f"\nFAILED {message}\n{source}", flush=True)
            seconds = time.perf_counter() - start_time
            print(f"{mode}: {results[mode].program_count} programs after {seconds:.0f} s", file=sys.stderr, flush=True)

    fired = sum((result.fired for result in results.values()), collections.Counter())
    rules = {rule for vendor in vendors for entry in list_passes(vendor).values() for rule in entry["rules"]}
    never_fired = sorted(rules - fired.keys() - UNREACHABLE_RULES)
    print("\nFired:", ", ".join(f"{rule} {fired[rule]}" for rule in sorted(rules & fired.keys())))
    print("\nNever fired:", ", ".join(never_fired) or "none", end="\n\n")
    for mode, result in results.items():
        discards = {reason.name: count for reason, count in result.discard_counts.items()}
        summary = f"{mode}: {result.program_count} programs, {len(result.failures)} failures, discards {discards}"
        print(summary, *result.find_exceeded_limits(), sep="\nFAILED ")
    return bool(never_fired) or any(result.failures or result.find_exceeded_limits() for result in results.values())


sys.exit(main())
