"""Launch each kind of CUDA kernel in one process, for compute-sanitizer to watch."""

import sys
from pathlib import Path

import cupy
import numpy as np

from seqkit import nn, ops

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from cuda_models import Decoder, NormLSTM
from op_table import CASES, several
from seqkit._core.mode import using
from support import random_tensor
from zoo_cells import ZOO, arguments_of, model_of

cupy.cuda.set_allocator(None)  # its pool hands out parts of large blocks, within which an overrun would go unseen
rng, lengths = np.random.default_rng(0), [3, 0, 2, 1, 1, 2]

LOOPS = [
    (nn.LSTM(128), "sequence"),  # weights in registers and shared memory
    (nn.GRU(37), "batch"),  # several sequences to a block, and a width that fills no quad
    (nn.LSTM(256), "batch"),  # teams whose blocks own columns
    (nn.LSTM(1500), "batch"),  # weights that do not fit on chip
    (nn.Recurrent(lambda: NormLSTM(256)), "batch"),  # teams whose blocks are dealt sequences
    (Decoder(256, generating=True), "batch"),
]

for model, path in LOOPS:
    with using(path=path):
        ops.sum(model(random_tensor(rng, lengths, 6, requires_grad=True).to("cuda"))).backward()
for cell in ZOO.values():  # tiles in registers, and a replay of two spans
    ops.sum(model_of(cell)(*(x.to("cuda") for x in arguments_of(cell, [18, 0, 2], rng)))[0]).backward()
for case in CASES:
    y = several(case.op(*case.tensors(case.draw(rng, [3, 2], np.float32), [3, 2], "cuda")))[0]
    if case.differentiable:
        ops.sum(y).backward()
ops.sum(nn.Dense(130)(nn.Embedding(3, 2050)(random_tensor(rng, [600]).to("cuda").astype(np.int64) % 3))).backward()
deep = random_tensor(rng, lengths, 3, 2100, requires_grad=True).to("cuda")
ops.sum(ops.einsum("bmk,bnk->bmn", deep, deep)).backward()  # a warp for each result, and a sum in pieces
cupy.cuda.runtime.deviceSynchronize()
print(f"{len(LOOPS) + len(ZOO)} loops and {len(CASES)} ops ran")
