import pytest
import torch

from benchmarks import gpu_check


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run make gpu-check")
def test_shrunk_on_the_cpu_every_check_passes_and_one_that_dies_stops_no_other(capsys, monkeypatch):
    monkeypatch.setattr(gpu_check, "graphs", exit_at_once)
    monkeypatch.setattr(gpu_check, "COMPILED", [])  # tests/gpu/test_compile.py has one of these.
    assert gpu_check.main(["--on-cpu"]) == 1
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[1] for row in rows] == ["ok"] * 6 + ["FAILED", "ok", "ok", "ok", "-", "ok", "ok"], rows
    assert "died with status 3" in rows[6][2]


def exit_at_once(*_):
    gpu_check.os._exit(3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(capsys):
    assert gpu_check.main([]) == 2
    assert "no CUDA GPU" in capsys.readouterr().out
