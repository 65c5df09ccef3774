"""Uses NVIDIA's driver through each of its interfaces, and prints what it finds as JSON.

It is a program of its own, since it also runs in a container that has only the files which it loaded outside.
"""

import ctypes
import json
import os
import struct
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

# Each thread writes 3 * its number + 1. The driver compiles this for any card from Maxwell on.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry fill(.param .u64 results)
{
    .reg .u32 %index, %value;
    .reg .u64 %base, %place;
    ld.param.u64 %base, [results];
    cvta.to.global.u64 %base, %base;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %value, %index, 3, 1;
    mad.wide.u32 %place, %index, 4, %base;
    st.global.u32 [%place], %value;
    ret;
}
"""
THREADS = 256
EGL_PLATFORM_DEVICE, EGL_VENDOR, NVIDIA = 0x313F, 0x3053, 0x10DE


class Failed(Exception):
    pass


def _calling(name: str) -> Callable[..., None]:
    """Returns a function that calls into the library, and raises Failed for any status but 0."""
    library = ctypes.CDLL(name)

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(library, function)(*arguments):
            raise Failed(f"{function} returned {status}")

    return call


def nvml() -> list[str]:
    call = _calling("libnvidia-ml.so.1")
    count = c_uint()
    found = []
    call("nvmlInit_v2")
    call("nvmlDeviceGetCount_v2", byref(count))
    for index in range(count.value):
        card = c_void_p()
        uuid = ctypes.create_string_buffer(96)
        call("nvmlDeviceGetHandleByIndex_v2", index, byref(card))
        call("nvmlDeviceGetUUID", card, uuid, len(uuid))
        found.append(uuid.value.decode())
    return sorted(found)


def _cuda_devices(call: Callable[..., None]) -> list[c_int]:
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count := c_int()))
    devices = [c_int() for _ in range(count.value)]
    for index, device in enumerate(devices):
        call("cuDeviceGet", byref(device), index)
    return devices


def cuda() -> list[str]:
    call = _calling("libcuda.so.1")
    found = []
    for device in _cuda_devices(call):
        call("cuDeviceGetUuid", uuid := ctypes.create_string_buffer(16), device)
        found.append(uuid.raw.hex())
    return found


def kernel() -> list[str]:
    call = _calling("libcuda.so.1")
    found = []
    for device in _cuda_devices(call):
        context = c_void_p()
        module = c_void_p()
        function = c_void_p()
        memory = c_uint64()
        results = c_uint * THREADS
        call("cuDevicePrimaryCtxRetain", byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuModuleLoadData", byref(module), PTX)
        call("cuModuleGetFunction", byref(function), module, b"fill")
        call("cuMemAlloc_v2", byref(memory), size := c_size_t(ctypes.sizeof(results)))
        parameters = (c_void_p * 1)(ctypes.addressof(memory))
        call("cuLaunchKernel", function, 1, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
        call("cuMemcpyDtoH_v2", back := results(), memory, size)
        if list(back) != [3 * index + 1 for index in range(THREADS)]:
            raise Failed(f"the kernel's result on device {device.value} is wrong")
        found.append(f"right on device {device.value}")
    return found


def egl() -> list[str]:
    library = ctypes.CDLL("libEGL.so.1")
    library.eglGetProcAddress.restype = c_void_p
    library.eglQueryString.restype = c_char_p
    query, display_of = map(library.eglGetProcAddress, (b"eglQueryDevicesEXT", b"eglGetPlatformDisplayEXT"))
    devices = (c_void_p * 64)()
    count = c_int()
    found = []
    if query and display_of:
        ctypes.CFUNCTYPE(c_uint, c_int, c_void_p, c_void_p)(query)(len(devices), devices, byref(count))
    for device in devices[: count.value]:
        display = ctypes.CFUNCTYPE(c_void_p, c_uint, c_void_p, c_void_p)(display_of)(EGL_PLATFORM_DEVICE, device, None)
        if library.eglInitialize(c_void_p(display), None, None):
            found.append(library.eglQueryString(c_void_p(display), EGL_VENDOR).decode())
    # Only NVIDIA's driver is brought into a container.
    return [vendor for vendor in found if "NVIDIA" in vendor]


def vulkan() -> list[str]:
    call = _calling("libvulkan.so.1")
    instance = c_void_p()
    cards = (c_void_p * 64)()
    found = []
    # VkInstanceCreateInfo with only its type set.
    call("vkCreateInstance", struct.pack("i60x", 1), None, byref(instance))
    call("vkEnumeratePhysicalDevices", instance, byref(count := c_uint(len(cards))), cards)
    for card in cards[: count.value]:
        ctypes.CDLL("libvulkan.so.1").vkGetPhysicalDeviceProperties(
            c_void_p(card), raw := ctypes.create_string_buffer(2048)
        )
        vendor, name = struct.unpack_from("8xI8x256s", raw)
        if vendor == NVIDIA:
            found.append(name.partition(b"\0")[0].decode())
    return found


def devices() -> list[str]:
    """Returns the GPUs' device files that this process can open."""
    found = []
    for path in sorted(f"/dev/{name}" for name in os.listdir("/dev") if name[:6] == "nvidia" and name[6:].isdigit()):
        try:
            os.close(os.open(path, os.O_RDWR))
        except OSError:
            continue
        found.append(path)
    return found


def _libraries() -> list[str]:
    """Returns the paths of the loaded libraries, from the loader's list, whose first entry is the program's handle."""
    found = []
    entry = ctypes.CDLL(None)._handle
    while entry:
        _, name, _, entry = struct.unpack("4P", ctypes.string_at(entry, struct.calcsize("4P")))
        found.append(os.fsdecode(ctypes.string_at(name)))
    return [path for path in found if path.startswith("/")]


def main() -> None:
    results: dict[str, object] = {}
    for test in (devices, nvml, cuda, kernel, egl, vulkan):
        try:
            results[test.__name__] = {"found": test()}
        except (OSError, AttributeError) as error:
            results[test.__name__] = {"missing": str(error).rpartition("/")[2]}
        except Failed as error:
            results[test.__name__] = {"failed": str(error)}
    # The driver's libraries need these, whichever of them this run has loaded.
    for name in ("libdl.so.2", "libpthread.so.0", "librt.so.1", "libm.so.6"):
        ctypes.CDLL(name)
    modules = [path for module in sys.modules.values() if (path := getattr(module, "__file__", None))]
    print(json.dumps({"results": results, "libraries": _libraries(), "modules": modules}), flush=True)
    # A driver's own clean-up is no part of the test.
    os._exit(0)


if __name__ == "__main__":
    main()
