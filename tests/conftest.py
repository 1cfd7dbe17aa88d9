import gc
import os
from contextlib import nullcontext
from unittest.mock import patch

import torch

# Triton reads this when it is imported, which transformers may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

import pytest
import tiny
import transformers
from huggingface_hub import constants
from hypothesis import settings

import compress
from compress.cli import main
from compress.kernels.cpu import native

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()

LONGEST_FILES = ("test_compiled", "test_matmul", "test_other_builds", "test_real_model")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the processes end together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Spares each collection in a test from scanning all that has been imported, in 0.5 s."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_assets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("assets"))
        patch.setattr(constants, "HF_ASSETS_CACHE", folder)
        patch.setenv("HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(autouse=True)
def _several_threads_for_native_code(request):
    """`make test` gives each process one thread, which is quicker, but would hide races here."""
    before = torch.get_num_threads()
    if request.path.parent.name in ("kernels", "runtime", "kv", "serve", "entropy"):
        torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny Llama's folder. Tests must not change it."""
    return tiny.save(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def checkpoint(source, tmp_path_factory, _own_assets_cache):
    """That Llama at 4 bits. Tests must not change it."""
    return compress.run(source, tmp_path_factory.mktemp("made") / "out", **tiny.calibration()).path


@pytest.fixture(scope="module")
def exact_matmuls():
    """Calibrates in FP32 even on a CPU that has faster matmuls, whose noise would hide a slip."""
    with patch("compress.pipeline.layerwise.statistics.calibration_precision", nullcontext):
        yield


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def pretend_gpu():
    """The pretend GPU, with its counts. See tests/support/pretend_cuda."""
    if os.environ["TRITON_INTERPRET"] != "1":
        pytest.skip("the pretend GPU needs Triton's interpreter")
    with pytest.importorskip("pretend_cuda").pretend_cuda() as gpu:
        yield gpu


@pytest.fixture
def cuda(request):
    """A CUDA device: the real one if there is one, and otherwise the pretend one."""
    if os.environ["TRITON_INTERPRET"] == "1":
        request.getfixturevalue("pretend_gpu")
    return torch.device("cuda", 0)


@pytest.fixture(params=native.supported_isas() if native else [])
def isa(request):
    """Forces each instruction set that this CPU can run."""
    before = native.current_isa()
    native.use_isa(request.param)
    yield request.param
    native.use_isa(before)
