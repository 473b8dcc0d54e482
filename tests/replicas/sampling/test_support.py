import pytest
import torch

from lorafleet.replicas.sampling.sampler import Sampler
from lorafleet.replicas.sampling.support import pack_support, unpack_support


@pytest.mark.parametrize("share", [0.0001, 0.5, 1])
def test_a_support_travels_whole_in_little_more_than_a_bit_a_token(share):
    vocab, device = 151_937, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kept = torch.rand(vocab, generator=torch.Generator().manual_seed(0)) < share
    kept[[0, -1]] = True
    logits = torch.zeros(1, vocab).masked_fill(~kept, -torch.inf).to(device)
    packed = pack_support(Sampler(1, vocab, device).supports(logits)[0].cpu().numpy())
    assert unpack_support(packed) == kept.nonzero()[:, 0].tolist()
    assert len(packed) <= min(12 * kept.sum(), 0.19 * vocab)
