"""What the doctor advises for each error that a device or its driver gives."""

import re

INSTALL_TORCH = "install a torch build that matches your driver and card, from https://pytorch.org/get-started"
FIND_THE_FAULT = (
    "try another program on the card. If that fails too, reboot and look at dmesg; if not, try another build of torch"
)

_BY_ERROR = {  # the first pattern that matches
    "out.?of.?(device.)?memory|ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED": (
        "the card is full: end the programs that use it (nvidia-smi or rocm-smi lists them), or choose another card "
        "with CUDA_VISIBLE_DEVICES"
    ),
    "busy or unavailable|exclusive": "another process has the card to itself: wait for it, or choose another card",
    "kernel image|invalid device function|NoBinaryForGpu|ARCH_MISMATCH": (
        f"torch has no kernels for the card: {INSTALL_TORCH}"
    ),
    "system not yet initialized": "start the nvidia-fabricmanager service, in the same version as the driver",
    "version mismatch|forward compatibility|unsupported display driver": (
        "the driver's libraries are not those of the running kernel module, as after an update: reboot. "
        "In a container, remove the driver libraries that the image brings"
    ),
    "driver version is insufficient|driver on your system is too old|unsupported toolchain": (
        f"update the driver, or {INSTALL_TORCH}"
    ),
    "couldn't communicate|Driver Not Loaded": (
        "the NVIDIA driver is not running: reboot, and reinstall the driver if that does not help. "
        "On a machine with no card, ignore this"
    ),
    "Insufficient Permissions|blocked by the operating system|Permission denied|No devices were found": (
        "give this user or container access to the card, as with docker's --gpus all"
    ),
    r"\bECC\b|uncorrectable|illegal memory access|fallen off the bus|GPU is lost|device handle|launch failure|"
    "wrong values|did not finish": "the card or its driver has failed: reboot, and look for Xid errors in dmesg",
    "CUBLAS|cuDNN|undefined symbol|shared object|stub library": (
        "torch may be loading another CUDA's libraries: unset LD_LIBRARY_PATH, or reinstall torch"
    ),
}


def cure_for(error: str, otherwise: str) -> str:
    return next((cure for words, cure in _BY_ERROR.items() if re.search(words, error, re.IGNORECASE)), otherwise)
