"""Running checks on generated programs, and limiting how many of them are discarded."""

import collections
import math
from dataclasses import dataclass, field

from lowerkit.common.rewrite import Precision
from tests.fuzz.generator import generate_program
from tests.fuzz.oracles import DifferentialTest, Discard
from tests.fuzz.settings import CONFIGURATIONS


class Check:
    """A `check_` method of `DifferentialTest`, with its arguments."""

    def __init__(self, method, vendor, target, precision, **options):
        self.method, self.vendor, self.options = method, vendor, options
        self.target, self.precision = target, precision

    def __call__(self, test):
        self.method(test, self.vendor, self.target, self.precision, **self.options)

    def __str__(self):
        return f"{self.vendor.VENDOR.name}:{self.target}:{self.precision} {self.options or ''}".strip()


@dataclass
class FuzzResult:
    program_count: int = 0
    discard_counts: collections.Counter = field(default_factory=collections.Counter)
    """For each `DiscardReason`, the number of programs with at least one such discard."""
    fired: collections.Counter = field(default_factory=collections.Counter)
    failures: list[tuple[str, str]] = field(default_factory=list)
    """The error message and the source of each failing program."""

    def run_checks(self, generated, checks):
        """Run `checks` on one program, up to the first failure. Programs with edge cases are not quantized."""
        self.program_count += 1
        try:
            test = DifferentialTest(generated)
        except Discard as discard:
            self.discard_counts[discard.reason] += 1
            return
        reasons = set()
        for check in checks:
            try:
                if not (generated.has_edge_cases and Precision(check.precision).is_quantized):
                    check(test)
            except Discard as discard:
                reasons.add(discard.reason)
            except Exception as error:
                self.failures.append((f"{check} {type(error).__name__}: {str(error)[:700]}", repr(generated)))
                break
        self.discard_counts.update(reasons)
        self.fired += test.fired

    def merge(self, other):
        self.program_count += other.program_count
        self.discard_counts += other.discard_counts
        self.fired += other.fired
        self.failures += other.failures

    def find_exceeded_limits(self):
        """Describe each discard reason that occurred more often than its limit allows."""
        return [
            f"{count} of {self.program_count} programs were discarded because {reason.description}; "
            f"the limit is {reason.max_fraction:.0%}"
            for reason, count in self.discard_counts.items()
            if count > math.ceil(reason.max_fraction * self.program_count)
        ]

    def assert_passed(self):
        errors = [*("\n".join(failure) for failure in self.failures), *self.find_exceeded_limits()]
        assert not errors, "\n\n".join(errors)


def create_prepare_checks(vendor, index):
    """Return a check of `prepare` for each configuration. `index` selects the one that also checks idempotence."""
    configurations = CONFIGURATIONS[vendor.VENDOR.name]
    repeated = configurations[index % len(configurations)]
    return [
        Check(DifferentialTest.check_prepare, vendor, *configuration, check_idempotence=configuration == repeated)
        for configuration in configurations
    ]


def fuzz_prepare(vendor, program_count):
    """Check `vendor.prepare` on `program_count` programs. Each vendor has its own fixed seeds."""
    result = FuzzResult()
    for seed in range(program_count):
        result.run_checks(generate_program(f"{vendor.VENDOR.name} {seed}"), create_prepare_checks(vendor, seed))
    return result


def fuzz_simulator(vendor, configurations, first_seed=0):
    """Check `vendor.lower` on one program for each target and precision in `configurations`."""
    result = FuzzResult()
    for seed, configuration in enumerate(configurations, first_seed):
        generated = generate_program(seed, include_edge_cases=False)
        result.run_checks(generated, [Check(DifferentialTest.check_lower, vendor, *configuration)])
    return result
