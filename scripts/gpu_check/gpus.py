"""Asks the driver for the visible GPUs, in a process of its own since a sick driver hangs."""

import ctypes
import subprocess
import sys

TIMEOUT_SECONDS = 30


class NoGpu(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(f"no GPU, so nothing was checked: {reason}; --emulated needs none")


def find() -> list[str]:
    command = [sys.executable, "-m", __name__]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise NoGpu(f"the driver did not answer within {TIMEOUT_SECONDS} s") from None
    if answer.returncode != 0 or not answer.stdout:
        raise NoGpu(answer.stderr.strip() or "the driver lists none")
    return answer.stdout.splitlines()


def print_names() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("NVIDIA's driver (libcuda.so.1) is not installed")
    count = ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(error, ctypes.byref(text))
        sys.exit(f"the driver answers with error {error}, {(text.value or b'unknown').decode()}")
    for index in range(count.value):
        device = ctypes.c_int()
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        print(name.value.decode())


if __name__ == "__main__":
    print_names()
