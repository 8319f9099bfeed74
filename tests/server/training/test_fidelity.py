import torch

from sparkloom_server.training.fidelity import _close


def test_only_logits_may_shift_and_only_all_of_a_token_alike():
    outputs = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    shifted = outputs + torch.tensor([[1.0], [-2.0], [3.0]])
    assert _close(0.1, True, outputs, shifted)
    assert not _close(0.1, False, outputs, shifted)
    assert not _close(0.1, True, outputs, outputs.flip(1))
