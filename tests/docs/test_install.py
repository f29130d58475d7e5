"""An installed copy of the package runs examples/digits.py outside the checkout."""

import shutil
import sys

import pytest

from tests.support.checkout import ROOT, run_command, run_python


@pytest.mark.slow
@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_example_runs_on_installed_package(install_method, tmp_path):
    source_directory, install_directory = tmp_path / "source", tmp_path / "site"
    ignore_filter = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        ROOT / "torch_clfmetrics", source_directory / "torch_clfmetrics", ignore=ignore_filter
    )
    for file_name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file_name, source_directory)
    if install_method == "wheel":
        run_command(
            sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source_directory
        )
        (requirement,) = tmp_path.glob("*.whl")
    else:
        author_options = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "-m", "All files"]):
            run_command("git", *author_options, *command, directory=source_directory)
        requirement = f"git+{source_directory.as_uri()}"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        install_directory,
        requirement,
    )
    shutil.rmtree(source_directory)

    example_path = shutil.copy(ROOT / "examples" / "digits.py", tmp_path)
    # An empty `NUMBA_CACHE_DIR` overrides any cache directory that the test process has set.
    environment = {"PYTHONPATH": str(install_directory), "NUMBA_CACHE_DIR": ""}
    output = run_python(example_path, "--epochs", "1", directory=tmp_path, **environment).stdout
    assert "Confusion matrix" in output
    assert (install_directory / "torch_clfmetrics" / "py.typed").exists()
    # numba writes its `.nbc` cache files next to the source that it compiled.
    assert list(install_directory.rglob("*.nbc")), (
        f"expected numba cache files in {install_directory}, but found none"
    )
