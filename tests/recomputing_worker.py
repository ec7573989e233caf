"""One of two processes, which compares each way of saving memory with the plain shared step."""

import copy
from itertools import product

import torch

from reidkit.models import Architecture, Encoder
from reidkit.models.recomputing import Budget
from reidkit.utils.distributed import joined
from support import TinyBackbone

# Six groups go to the processes whole, and three must exchange their statistics.
CASES = list(product((4, 8), (Budget(4, 0, True), Budget(0, 99, True), Budget(0, 0, True))))

with joined(torch.device("cpu")):
    torch.manual_seed(0)
    for size, budget in CASES:
        plain = Encoder(TinyBackbone(), Architecture(bn_group_size=size, two_stems=True))
        encoders, images = (plain, copy.deepcopy(plain).limit(budget)), torch.randn(2, 12, 3, 16, 8)
        for encoder in encoders:
            encoder(*images).embedding.sin().sum().backward()
        torch.testing.assert_close(*(each.state_dict() for each in encoders))
        gradients = ([value.grad for value in each.parameters()] for each in encoders)
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    print(f"compared {len(CASES)}")
