"""Prints what was built, and checks each kernel against its reference on your devices."""

import argparse
import platform
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from oversquash_ext import _native, reference
from oversquash_ext._common import Record
from oversquash_ext._common.devices import available_devices, parse_device
from oversquash_ext._common.measure import relative_error
from oversquash_ext._common.output import progress, table
from oversquash_ext._tools.doctor.cases import Maker, cases
from oversquash_ext.ops._rows import FLOAT_TYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="check only this device, such as cpu or cuda:1")


def run(options: argparse.Namespace) -> Record:
    devices = [parse_device(options.device)] if options.device else available_devices()
    checks = []
    for device in devices:
        progress(f"checking {device}")
        checks += list(_check_device(device))
    return {
        "version": _native.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "instruction_set": _native.binary.instruction_set(),
        **_native.binary.build_info(),
        "devices": {str(device): _device_name(device) for device in devices},
        "checks": checks,
        "ok": all(check["ok"] for check in checks),
    }


def _device_name(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return name if _native.has_kernels(device) else f"{name} (no kernels built: uses the reference)"


def _check_device(device: torch.device) -> Iterator[Record]:
    generator = torch.Generator().manual_seed(0)
    for name, makers, shapes, roundings in cases(generator):
        for dtype in FLOAT_TYPES:
            inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
            summing = 100 * torch.finfo(reference.accumulator(dtype)).eps
            tolerance = roundings * torch.finfo(dtype).eps + summing
            check = {"device": str(device), "kernel": name, "dtype": str(dtype).split(".")[1]}
            try:
                error = _error(makers, inputs, device)
            except RuntimeError as failure:
                yield {**check, "error": None, "ok": False, "message": str(failure)}
            else:
                yield {**check, "error": error, "ok": error is not None and error <= tolerance}


def _error(makers: list[Maker], inputs: list[Tensor], device: torch.device) -> float | None:
    """The error in outputs and gradients, against the float64 reference on the CPU."""
    actual, expected = [], []
    for make in makers:
        actual += _with_gradients(make(device, False), [tensor.to(device) for tensor in inputs])
        exact = make(torch.device("cpu"), True)
        expected += _with_gradients(exact, [tensor.double() for tensor in inputs])
    return relative_error(actual, expected)


def _with_gradients(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    # Small integers, which every dtype holds exactly.
    upstream = (torch.arange(out.numel()) % 7 - 2).view(out.shape).to(out)
    return [out, *torch.autograd.grad(out, leaves, upstream)]


def describe(report: Record) -> list[str]:
    cuda = (
        f"{report['cuda']}, for {report['cuda_architectures']}" if report["cuda"] else "not built"
    )
    threads = f"{report['threads']} threads" if report["openmp"] else "one thread (no OpenMP)"
    choices = ", ".join(report["instruction_sets"])
    lines = [
        f"oversquash-ext {report['version']}, torch {report['torch']}, Python {report['python']}",
        f"compiler: {report['compiler']}",
        f"CPU kernels: {report['instruction_set']} (of {choices}), {threads}",
        f"CUDA kernels: {cuda}",
    ]
    for device, name in report["devices"].items():
        rows: dict[str, list[str]] = {"": [str(dtype).split(".")[1] for dtype in FLOAT_TYPES]}
        for check in report["checks"]:
            if check["device"] == device:
                error = "" if check["error"] is None else f"{check['error']:.0e} "
                rows.setdefault(check["kernel"], []).append(
                    error + ("ok" if check["ok"] else "FAILED")
                )
        lines += ["", f"{device}: {name}", table([[key, *row] for key, row in rows.items()])]
    lines += ["", "Errors cover outputs and gradients, relative to the float64 reference."]
    lines += sorted({check["message"] for check in report["checks"] if "message" in check})
    lines.append("All checks passed." if report["ok"] else "Some checks FAILED.")
    return lines
