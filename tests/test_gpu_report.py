"""`make gpu`, on the CPU at a tiny size."""

import sys

import pytest

from benchmarks import gpu, gpu_parts, workloads


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("memory-16", "a cache of"),
        ("step-1.7b", "Kernel in the reference and the update"),
        ("decode-8b", "Kernel in decoding"),
    ],
)
def test_part_prints_its_measurements(part, expected, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "measure_min_seconds", lambda function, device: 1)  # the rates are not under test
    gpu_parts.run_part(part, tiny=True)
    assert expected in capsys.readouterr().out


def test_failure_and_timeout_do_not_stop_the_other_parts(tmp_path, monkeypatch):
    scripts = {"crash": "print('so far'); 1 / 0", "hang": "print('begun', flush=True); import time; time.sleep(99)"}
    build_command = gpu.build_command
    monkeypatch.setattr(gpu, "STAGES", [(["hang"], 2), (["crash", "tests", "paper-rank"], 240)])
    monkeypatch.setattr(
        gpu,
        "build_command",
        lambda part, tiny: [sys.executable, "-c", scripts[part]] if part in scripts else build_command(part, tiny),
    )
    monkeypatch.setattr(sys, "argv", ["gpu", "--tiny", "--out", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit, match="^1$"):
        gpu.main()
    report = (tmp_path / "report.md").read_text()
    for expected in ("hang: timed out", "crash: failed", "so far", "ZeroDivisionError", "tests: passed", "| update "):
        assert expected in report, report
    assert "paper-rank: passed" in report
