"""Optimisers. A `model` is a layer, a parameter or a list of them; parameters that are made later are seen."""

from ._clip import clip_grad_norm
from ._optimizers import SGD, Adam, AdamW
from ._schedules import cosine_decay, linear_decay, one_cycle, step_decay

__all__ = ["SGD", "Adam", "AdamW", "clip_grad_norm", "cosine_decay", "linear_decay", "one_cycle", "step_decay"]
