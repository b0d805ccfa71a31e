"""What must hold of a release. The workflow that builds the wheels runs this on each."""

import ctypes

import pytest
import torch
import yaml

from oversquash_ext import __version__, _native

from support import ROOT

BUILD = _native.binary.build_info()


def test_the_citation_has_the_version_of_the_package():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == __version__


@pytest.mark.skipif(
    not (BUILD["openmp"] and BUILD["compiler"].startswith("GNU")), reason="not built with libgomp"
)
def test_the_binary_shares_the_openmp_runtime_of_torch():
    def runtime_of(module):
        """A name is looked up in the libraries that the module needs, too."""
        return ctypes.cast(ctypes.CDLL(module.__file__).omp_get_thread_num, ctypes.c_void_p).value

    assert runtime_of(_native.binary) == runtime_of(torch._C)
