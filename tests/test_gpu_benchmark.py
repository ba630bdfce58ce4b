"""How `bench.gpu` orders its steps and reports them. The steps themselves are run by `--rehearse`."""

import pytest
import typer

from bench import gpu

RATES = {"toolkit": 3000, "eager": 1000, "compiled": 1500}


@pytest.mark.parametrize(
    ("failing", "parity", "ratio"), [("parity", "failed", "2.00x compiled"), ("compiled", "passed", "3.00x eager")]
)
def test_a_failed_step_stops_no_other_and_shows_in_the_table(monkeypatch, capsys, failing, parity, ratio):
    printed_before = {}

    def run_step(step, folder, rehearse, seconds):
        printed_before[step] = capsys.readouterr().out
        if step == failing:
            return "failed"
        if step in RATES:
            gpu.Figure(folder.name, "short", step, RATES[step], 1e12, 1).record(folder)
        return "passed"

    monkeypatch.setattr(gpu, "run_step", run_step)
    with pytest.raises(typer.Exit) as stopped:
        gpu.main(["roberta-base"], rehearse=True)
    assert stopped.value.exit_code == 1
    assert "toolkit: 3,000 tokens/s" in printed_before["eager"]
    assert "3.00x eager" in printed_before["compiled"]
    output_head = capsys.readouterr().out
    assert f"| roberta-base | short | {parity} | 3,000 | {ratio} |" in output_head
    assert f"Unfinished: roberta-base, step {failing}: failed" in output_head
