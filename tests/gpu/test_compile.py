"""One card of those that `make gpu-check FLAGS=--on-cpu` compiles for."""

import pytest

from tests.gpu import no_driver


@pytest.mark.skipif(not no_driver.IS_POSSIBLE, reason="needs g++ and Triton")
def test_the_gpu_path_compiles_once_fits_the_card_and_is_lean():
    """One test, since starting its process takes long."""
    found = no_driver.call("tests.gpu.compile_checks:quick")
    model, planted = found["model"], found["planted"]
    assert any("flex_attention_backward" in name for name in model["kernels"])
    assert "_attend_in_parts" in model["kernels"]
    assert model["shared_kib"] <= model["card_kib"] and not model["recompiled"]
    assert planted["shared_kib"] > planted["card_kib"] and planted["recompiled"]
    # A pass is padded before its layers, and a token's planned cost leaves the padding out.
    assert model["pads"] == 0
    assert model["planned_over_true"] == pytest.approx(1, abs=0.05)
    assert 0 < sum(found["decode"].values()) <= 9, found["decode"]
