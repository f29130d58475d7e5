"""numba's disk cache is used if it is intact, and replaced if it is corrupted."""

from functools import partial

import numba
import pytest

from torch_clfmetrics.kernels.caching import compile_with_cache

CORRUPTIONS = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "partly zeroed": lambda content: content[:200] + bytes(40) + content[240:],
}


def triple_number(number):
    return 3 * number


def compile_and_report_cache_hit():
    """Compile `triple_number`, and return whether numba loaded it from the disk cache."""
    compiled = compile_with_cache(
        "triple_number", triple_number, partial(numba.njit, "int64(int64)")
    )
    assert compiled(5) == 15
    return bool(compiled.stats.cache_hits)


# numba's index file, numba's code file, and this package's checksum of both.
@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_cache_file_is_recompiled_and_overwritten(
    corruption, suffix, tmp_path, monkeypatch
):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [compile_and_report_cache_hit(), compile_and_report_cache_hit()] == [False, True]
    (cache_file,) = tmp_path.rglob(f"*.{suffix}")
    cache_file.write_bytes(CORRUPTIONS[corruption](cache_file.read_bytes()))
    assert [compile_and_report_cache_hit(), compile_and_report_cache_hit()] == [False, True]


def test_each_cpu_type_has_its_own_cache_files(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    codegen = numba.core.registry.cpu_target.target_context.codegen()
    # numba identifies the target of compiled code by this (platform, CPU name, features) tuple.
    platform, _, features = codegen.magic_tuple()
    for cpu_name in "first_cpu", "second_cpu":
        target_description = (platform, cpu_name, features)
        monkeypatch.setattr(
            type(codegen),
            "magic_tuple",
            lambda _, target_description=target_description: target_description,
        )
        assert [compile_and_report_cache_hit(), compile_and_report_cache_hit()] == [False, True]
    # Each CPU type has its own index file (.nbi). With a shared index, concurrent processes could
    # both write the code file *.1.nbc.
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.1.nbc"))) == 2
