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

LONGEST_FILES = ("test_compiled", "test_triton", "test_other_builds", "test_real_model")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the processes end together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def _own_assets_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("assets"))
        patch.setattr(constants, "HF_ASSETS_CACHE", folder)
        patch.setenv("HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny Llama's folder. Tests must not change it."""
    return tiny.save(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def checkpoint(source, tmp_path_factory, _own_assets_cache):
    """That Llama at 4 bits. Tests must not change it."""
    return compress.run(source, tmp_path_factory.mktemp("made") / "out", **tiny.calibration()).path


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


@pytest.fixture(params=native.supported_isas())
def isa(request):
    """Forces each instruction set that this CPU can run."""
    before = native.current_isa()
    native.use_isa(request.param)
    yield request.param
    native.use_isa(before)
