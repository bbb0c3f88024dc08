import pytest

from memlayers.tasks.collision import collision_trajectories, gain_floor, repeated_write


@pytest.mark.parametrize("backend", ["reference", "chunked"])
def test_the_papers_table(backend):
    chances = collision_trajectories(backend=backend)
    table = {rule: [round(p[t - 1].item(), 5) for t in (52, 112)] for rule, p in chances.items()}
    assert table == {
        "bayesian": [0.73106, 0.72309],
        "delta": [0.73106, 0.35138],
        "additive": [1.0, 0.00054],
    }


def test_an_orthogonal_flood_harms_no_rule():
    for chances in collision_trajectories(overlap=0.0).values():
        assert chances[-1].item() == pytest.approx(chances[51].item(), abs=1e-9)


@pytest.mark.parametrize("process_var", [0.005, 0.05, 2.0])
def test_repeated_writes_reach_the_closed_forms(process_var):
    gain, variance = repeated_write(process_var, overlap=0.6)
    assert gain[-1].item() == pytest.approx(gain_floor(process_var))
    assert variance.diff()[-1].item() == pytest.approx(0.64 * process_var)
