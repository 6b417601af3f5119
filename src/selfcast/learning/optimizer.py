"""AdamW on the fp32 master weights."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from selfcast.config.schema import OptimizerConfig
from selfcast.errors import SelfcastError
from selfcast.models.distribution import fp32_blocks
from selfcast.models.policy import Policy


class Optimizer:
    def __init__(self, policy: Policy, config: OptimizerConfig) -> None:
        self._policy, self._max_grad_norm = policy, config.max_grad_norm
        masters = policy.masters.values()
        groups = [
            {"params": [master for master in masters if master.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [master for master in masters if master.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, betas=(config.beta1, config.beta2), fused=True)
        # All allocated now: on a GPU, what is left over is then really free for the cache and the activations.
        self._gradients = [torch.zeros_like(master) for master in masters]
        for (name, master), gradient in zip(policy.masters.items(), self._gradients, strict=True):
            master.grad = gradient
            moments = {kind: torch.zeros_like(master) for kind in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[master] = {"step": master.new_zeros(()), **moments}
            policy.parameters[name].register_post_accumulate_grad_hook(partial(_move_gradient, gradient))

    def step(self, lr: float) -> float:
        """Apply the accumulated gradient unless it is not finite, and clear it. Returns its norm."""
        masters = list(self._policy.masters.values())
        norm = torch.nn.utils.get_total_norm(self._gradients)
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(masters, self._max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
            self._policy.refresh()
        self._adamw.zero_grad(set_to_none=False)
        return float(norm)

    def state(self) -> dict[str, Tensor]:
        """The master weights and AdamW's moments, as `kind/parameter name`."""
        return {
            f"{kind}/{name}": tensor
            for name, master in self._policy.masters.items()
            for kind, tensor in {"weight": master, **self._adamw.state[master]}.items()
        }

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        state = self.state()
        if {key: tensor.shape for key, tensor in state.items()} != {key: tensor.shape for key, tensor in saved.items()}:
            raise SelfcastError(f"the checkpoint does not fit {self._policy.description.name}, which has changed since")
        for key, tensor in state.items():
            tensor.copy_(saved[key])
        self._policy.refresh()


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    """Accumulate in fp32: a bf16 sum would depend on the micro-batch split."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        total.add_(parameter.grad.float())
    elif total.is_cpu and total.ndim > 1:  # there, adding across precisions would make a whole converted copy
        for rows, block in fp32_blocks(parameter.grad):
            total[rows].add_(block)
    else:
        total.add_(parameter.grad)
    parameter.grad = None
