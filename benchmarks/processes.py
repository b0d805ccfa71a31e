"""Runs the command in a process of its own, to learn how much memory it takes."""

import subprocess
import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# A child's ru_maxrss would start from this process's size.
_PROGRAM = (
    "import sys; from oversquash_ext.cli import main; status = main(sys.argv[1:]);"
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]); sys.exit(status)"
)


def peak_gigabytes(*arguments):
    out = subprocess.check_output([sys.executable, "-P", "-c", _PROGRAM, *arguments])
    return int(out.split()[-1]) * 1024 / 1e9
