import json

import pytest

from support import run


def test_bench_times_the_first_member_and_the_ensemble(bundle_file, bundle):
    report = json.loads(run("dermedge", "bench", "--model", bundle_file, "--frames", 5, "--json").stdout)
    on_cpu = [timing for timing in report["timings"] if timing["back_end"] == "onnxruntime"]
    assert [timing["members"] for timing in on_cpu] == [1, len(bundle.members)]
    assert all(0 < timing["median_ms"] <= timing["p95_ms"] for timing in on_cpu)
    assert report["peak_mb"] > 1920 * 1080 * 3 / 10**6
    assert "median ms" in run("dermedge", "bench", "--model", bundle_file, "--frames", 1).stdout


@pytest.mark.parametrize("option", ["--frames", "--threads"])
def test_bench_refuses_a_count_of_zero(bundle_file, option):
    result = run("dermedge", "bench", "--model", bundle_file, option, 0)
    assert result.returncode == 1 and "must be at least 1" in result.stderr
