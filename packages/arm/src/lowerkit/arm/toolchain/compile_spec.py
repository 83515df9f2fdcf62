"""The compile spec of a job, and the validation of Vela's options."""

import configparser
import importlib.resources
from pathlib import Path
from typing import Any

from executorch.backends.arm.ethosu import EthosUCompileSpec
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

from lowerkit.common.errors import InputError
from lowerkit.common.lowering.vendor import Job

_SECTION_PREFIXES = {"system_config": "System_Config.", "memory_mode": "Memory_Mode."}


def validate_options(job: Job) -> None:
    """Raise `InputError` for an invalid Vela option, which Vela itself would report only after quantization."""
    options = {name: value for name, value in job.options.items() if value}
    if options and not job.target.is_npu:
        raise InputError(f"{', '.join(options)}: Vela's options apply to Ethos-U targets, not to {job.target.name}.")
    if not options.keys() & {"config_ini", *_SECTION_PREFIXES}:
        return
    path = Path(options.get("config_ini") or str(importlib.resources.files("ethosu") / "config_files/Arm/vela.ini"))
    config = configparser.ConfigParser()
    try:
        config.read_string(path.read_text())
    except (OSError, UnicodeError, configparser.Error) as error:
        raise InputError(f"Cannot read config_ini {path}: {error}") from None
    for option, prefix in _SECTION_PREFIXES.items():
        names = [section.removeprefix(prefix) for section in config.sections() if section.startswith(prefix)]
        if option in options and options[option] not in names:
            raise InputError(f"{path.name} has no {option} '{options[option]}'. Valid values: {', '.join(names)}.")


def create_compile_spec(job: Job) -> Any:
    """Return the compile spec for `job.target`. Ethos-U specs always include TOSA's int16 extension."""
    if not job.target.is_npu:
        uses_int16 = any(precision.has_integer_activations(16) for precision in job.context.precisions)
        return TosaCompileSpec(job.target.name + ("+int16" if uses_int16 else ""))
    flags, config_path = job.options["vela_flags"], job.options["config_ini"]
    return EthosUCompileSpec(
        job.target.name,
        system_config=job.options["system_config"],
        memory_mode=job.options["memory_mode"],
        extra_flags=flags.split() if isinstance(flags, str) else list(flags),
        config_ini=str(Path(config_path).resolve()) if config_path else "Arm/vela.ini",
    )
