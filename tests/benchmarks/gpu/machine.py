"""This module finds out what the machine has."""

import os
from importlib.util import find_spec

import torch

from tests.benchmarks.gpu.records import Skipped, add_note, add_row


def device_type():
    return "cuda" if torch.cuda.is_available() else "cpu"


def require_triton():
    if device_type() != "cuda":
        raise Skipped("The Triton kernels need a GPU, and there is none here.")
    if find_spec("triton") is None:
        raise Skipped("Triton is not installed.")


def describe(options):
    on_gpu = device_type() == "cuda"
    add_row(
        {
            "GPU": torch.cuda.get_device_name() if on_gpu else "none",
            "GPUs": torch.cuda.device_count(),
            "cores": os.cpu_count(),
            "torch": f"version {torch.__version__}",
            "kernels": os.environ["DETONATION_KERNEL"],
        }
    )
    if not on_gpu:
        add_note("There is no GPU here, so this report says nothing about CUDA or NCCL.")
    if options.small:
        add_note("This is a rehearsal at the smallest sizes, so its times mean nothing.")
