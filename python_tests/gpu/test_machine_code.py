"""What nvcc made of each kernel in the installed binary. Needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from oversquash_ext import _native

# PyPI's nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm, or a CUDA toolkit.
FOLDERS = [*map(str, Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin")), os.environ["PATH"]]
PATH = os.pathsep.join(FOLDERS)
BUILT_FOR = (_native.binary.build_info()["cuda_architectures"] or "").split()

pytestmark = [
    pytest.mark.skipif(
        all(name.endswith("-virtual") for name in BUILT_FOR), reason="no CUDA machine code"
    ),
    pytest.mark.skipif(
        not all(shutil.which(tool, path=PATH) for tool in ("cuobjdump", "nvdisasm", "nvcc")),
        reason="needs cuobjdump, nvdisasm and nvcc",
    ),
]

# Kernels that read features in wide tiles, by heads, or in the sorted scan.
WIDE = re.compile(r"Tile<[\w:]+, true>|AttendRowOp|attend_pairs_kernel|total_chunks|answer_queries")


def run(*command, given=None):
    variables = {**os.environ, "PATH": PATH}
    return subprocess.check_output(command, input=given, env=variables, text=True)


def kernels(binary, *options):
    """The name of each kernel, and what cuobjdump says about it."""
    _, *parts = re.split(r"Function(?: :)? (\w+)", run("cuobjdump", *options, binary))
    names = run("c++filt", "--no-params", given="\n".join(parts[::2])).splitlines()
    return list(zip(names, parts[1::2], strict=True))


def using_local_memory(found):
    """Spills and arrays that are indexed at run time both lie on the stack."""
    return [name for name, usage in found if not re.search(r"STACK:0 .*LOCAL:0 ", usage)]


def moving_narrowly(found):
    """In 16 bits any narrow access to a feature shows, since nothing else has two bytes."""
    return [
        name
        for name, code in found
        if not re.search(r"\bLDG\.E\.128", code) or re.search(r"\b(LD|ST)G?\.E\.[US]16", code)
    ]


@pytest.fixture(scope="module")
def resources():
    return kernels(_native.binary.__file__, "--dump-resource-usage")


def test_no_kernel_spills_or_keeps_a_local_array(resources):
    assert len(resources) > 250
    assert using_local_memory(resources) == []


def test_attention_leaves_room_for_three_or_four_blocks(resources):
    """Of 256 threads, on a multiprocessor with 65,536 registers and room for 2,048 threads."""
    tuned = re.compile(
        r"AttentionPass<ox::(\w+)Score, (?:float|ox::B?Float16), \(ox::Pass\)(\d), false>"
    )
    found = [(name, tuned.search(name), usage) for name, usage in resources if tuned.search(name)]
    assert len(found) >= 54
    for name, match, usage in found:
        blocks = 65_536 // (256 * int(re.search(r"REG:(\d+)", usage)[1]))
        if "AttendRowOp" in name:
            assert blocks >= (4 if match[2] == "0" else 3), name
        else:
            assert blocks >= (2 if match.groups() == ("Gatv2", "2") else 3), name


def test_wide_kernels_move_16_bytes_at_once():
    newest = max(
        re.findall(r"sm_(\d+)", run("cuobjdump", "-lelf", _native.binary.__file__)), key=int
    )
    found = kernels(_native.binary.__file__, "--dump-sass", "-arch", f"sm_{newest}")
    wide = [(name, code) for name, code in found if WIDE.search(name)]
    assert len(wide) > 190
    assert moving_narrowly(wide) == []


FAULTS = """
__global__ void sound(uint4* to, const uint4* from) { to[threadIdx.x] = from[threadIdx.x]; }

__global__ void local_array(uint4* to, const uint4* from, int i) {
  uint4 own[64];
  for (int j = 0; j < 64; ++j) own[j] = from[j];
  *to = own[i];
}

__global__ void narrow_load(float* to, const float* from) { *to = *from; }
__global__ void narrow_store(short* to, const uint4* from) {
  const uint4 word = *from;
  *to = word.x + word.y + word.z + word.w;
}
"""


def test_planted_faults_are_found(tmp_path):
    (source := tmp_path / "faults.cu").write_text(FAULTS)
    run("nvcc", "-cubin", source, "-o", binary := tmp_path / "faults.cubin")
    assert using_local_memory(kernels(binary, "--dump-resource-usage")) == ["local_array"]
    assert {*moving_narrowly(kernels(binary, "--dump-sass"))} == {"narrow_load", "narrow_store"}
