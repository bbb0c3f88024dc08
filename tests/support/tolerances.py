"""How close a result must be to the float64 token loop on the same rounded inputs."""

import torch


def tolerance(dtype, *, bayesian=False, gradient=False):
    if dtype == torch.float64:
        return 1e-9
    if dtype == torch.float32:
        return 1e-3 if bayesian else 1e-4
    return 2e-2 if gradient else 1e-2


def error(got, want):
    """‖got − want‖ / (‖want‖ + 0.01 √n), which suits inputs of order 1."""
    assert got.shape == want.shape
    if want.numel() == 0:
        return 0.0
    got, want = got.detach().to(want.device).double(), want.detach().double()
    return float((got - want).norm() / (want.norm() + 0.01 * want.numel() ** 0.5))


def assert_close(got, want, dtype, *, bayesian=False):
    """Compare two dicts of tensors, in which the names of gradients start with "d_"."""
    __tracebackhide__ = True
    assert got.keys() == want.keys()
    report, passed = [], True
    for name in want:
        found = error(got[name], want[name])
        bound = tolerance(dtype, bayesian=bayesian, gradient=name.startswith("d_"))
        within = found <= bound  # false for NaN
        report.append(f"{name} {found:.1e} {'<=' if within else 'EXCEEDS'} {bound:.0e}")
        passed &= within
    if not passed:
        raise AssertionError(", ".join(report))
