import pickle

import numpy as np
import pytest

from seqkit import nn, ops, optim

SCHEDULES = {
    "one_cycle": (optim.one_cycle(2, 20), lambda s, o: s.OneCycleLR(o, 2, 20, cycle_momentum=False)),
    "cosine_decay": (optim.cosine_decay(2, 20, final=0.1), lambda s, o: s.CosineAnnealingLR(o, 20, 0.1)),
    "linear_decay": (optim.linear_decay(2, 12, final=0.5), lambda s, o: s.LinearLR(o, 1, 0.25, 12)),
    "step_decay": (optim.step_decay(2, 6, 0.5), lambda s, o: s.StepLR(o, 6, 0.5)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_match_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, make = SCHEDULES[name]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2)
    theirs = make(torch.optim.lr_scheduler, optimizer)
    for step in range(20):
        assert pickle.loads(pickle.dumps(ours))(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-9)
        optimizer.step()
        theirs.step()


def test_warm_up_and_staying_at_the_end():
    assert list(map(optim.linear_decay(6, 5, warmup_steps=2), range(7))) == pytest.approx([2, 4, 6, 4, 2, 0, 0])
    assert optim.one_cycle(1, 10)(50) == pytest.approx(4e-6)
    with pytest.raises(ValueError, match="warmup_steps is 6"):
        optim.cosine_decay(1, 5, warmup_steps=6)


def test_an_optimiser_follows_a_schedule_until_it_is_given_a_number():
    p = nn.Parameter(np.zeros(1))
    optimizer = optim.SGD(p, lr=lambda step: 10.0**step)
    ops.sum(p).backward()
    for _ in range(3):
        optimizer.step()
    assert (p.item(), optimizer.lr) == (-111, 1000)
    optimizer.lr = lambda step: -1
    with pytest.raises(ValueError, match="SGD: lr must be"):
        optimizer.step()
    optimizer.lr = 0.5
    optimizer.step()
    assert p.item() == -111.5
