"""Real OpenGL and Vulkan programs draw on Xvfb, with Mesa's software renderer as the node's driver."""

import collections
import os
import struct
from pathlib import Path

import pytest
from lab import driving, overrides, versions

RUN = "srun --gres=gpu:1 --mem=2G sdocker run"
GRAPHICS = "-e NVIDIA_DRIVER_CAPABILITIES=graphics,compute,utility"
# As for any offloaded rendering: the X server names its own vendor otherwise.
DISPLAY = "export DISPLAY=:7 XAUTHORITY=$PWD/cookies __GLX_VENDOR_LIBRARY_NAME=nvidia"


def colours(path):
    """How often each of the colours of Xvfb's screen occurs, coarsely."""
    data = path.read_bytes()
    header = struct.unpack(">25I", data[:100])
    pixels = data[header[0] + 12 * header[19] :]
    return collections.Counter(
        (red >> 6, green >> 6, blue >> 6) for blue, green, red, _ in struct.iter_unpack("4B", pixels)
    )


@pytest.fixture
def user(users):
    """With a display that only its cookie opens."""
    user = users("user1", DISPLAY)
    if not user.out("find /usr/lib/*-linux-gnu -maxdepth 1 -name 'libgallium-*'"):
        pytest.skip("before 24.2, Mesa loads its renderer by a path, and so can't stand in for NVIDIA's driver")
    with overrides.devices("graphics"):
        server = user.start(
            "xauth add :7 . $(mcookie); "
            "Xvfb :7 -screen 0 520x520x24 -auth cookies -fbdir . -noreset -displayfd 1 & cat; kill $!; wait"
        )
        server.expect("7\n")
        yield user
        server.finish()


def draws(user, command, seen, name):
    driving.until(lambda: len(colours(user.files / "Xvfb_screen0")) == 1, "an empty screen")
    job = user.start(command.replace("srun", "srun --job-name=draw", 1))

    def is_drawn():
        assert job.process.poll() is None, (job.finish(), job.seen)
        return seen(colours(user.files / "Xvfb_screen0"))

    driving.until(is_drawn, f"{name} to draw")
    if directory := os.environ.get("SDOCKER_LAB_SCREENSHOTS"):
        Path(directory, f"{name}.xwd").write_bytes((user.files / "Xvfb_screen0").read_bytes())
    user.out("scancel --name=draw")
    job.finish()


def gears(counts):
    return all(
        sum(n for colour, n in counts.items() if colour[i] > 1 and sum(colour) == colour[i]) > 2000 for i in range(3)
    )


def cube(counts):
    """Its faces have a teal logo."""
    return len(counts) > 4 and sum(n for (red, green, blue), n in counts.items() if green > red < blue) > 5000


def test_graphics(user, other):
    # With a keeper, `hook` stands for `binds`.
    for route in sorted({*versions.routes()} - {"hook"}):
        with overrides.route(route):
            draws(user, f"{RUN} {GRAPHICS} lab/graphics glxgears", gears, f"glxgears-{route}")
            draws(
                user,
                f"{RUN} --gpus all,capabilities=graphics --network none lab/graphics vkcube",
                cube,
                f"vkcube-{route}",
            )
            egl = user.run(f"{RUN} {GRAPHICS} lab/graphics sh -c 'ls /dev/dri; eglinfo -B -p surfaceless'")
            assert egl.stdout.split()[:2] == ["card2", "renderD130"] and "llvmpipe" in egl.stdout, egl
            if route != "cdi":
                # The control: no injection.
                bare = user.run(f"{RUN} lab/graphics sh -c 'ls /dev/dri; vkcube --c 1'")
                assert "compatible Vulkan installable client driver" in bare.stdout, bare
                assert "No such file" in bare.stderr

    draws(user, f"{RUN.replace('srun', 'srun --x11')} {GRAPHICS} lab/graphics glxgears", gears, "glxgears-x11")
    spank = "NVIDIA_DRIVER_CAPABILITIES=all srun --gres=gpu:1 --mem=2G --container-image=lab/graphics"
    assert "direct rendering: Yes" in user.out(f"{spank} glxinfo -B")
    # The display is closed to those without the cookie.
    assert "unable to open display" in other.run(f"DISPLAY=:7 {RUN} {GRAPHICS} lab/graphics glxinfo").stderr

    lacking = user.run(f"{RUN} {GRAPHICS} lab/debian true").stderr
    assert "need libegl1 and libxext6" in lacking and user.run(f"{RUN} {GRAPHICS} lab/graphics true").stderr == ""
    user.start(f"{RUN} lab/busybox sh -c 'echo held; cat'").expect("held")
    assert other.out(f"{RUN} {GRAPHICS} lab/graphics ls /dev/dri").split() == ["card0", "renderD128"]
