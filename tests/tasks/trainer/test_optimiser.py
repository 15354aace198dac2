import torch

from grukit.tasks.trainer.optimiser import orthogonalised


def test_muon_keeps_the_singular_vectors_and_evens_out_the_values():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(48, 16), full_matrices=False)
    core = left.T @ orthogonalised(left * torch.logspace(0, -2, 16) @ right) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < core.diag().min() <= core.diag().max() < 1.25
