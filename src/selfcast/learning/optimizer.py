"""AdamW on the fp32 master weights."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from selfcast.config.schema import OptimizerConfig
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
        for name, parameter in policy.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, policy.masters[name]))

    def step(self, lr: float) -> float:
        """Apply the accumulated gradient unless it is not finite, and clear it. Returns its norm."""
        masters = list(self._policy.masters.values())
        norm = torch.nn.utils.get_total_norm([master.grad for master in masters if master.grad is not None])
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(masters, self._max_grad_norm, norm)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
            self._policy.refresh()
        self._adamw.zero_grad(set_to_none=False)  # fresh memory costs page faults
        return float(norm)

    def unallocated_bytes(self) -> int:
        """What the gradients and the two moments will still take: they appear with the first update."""
        masters = self._policy.masters.values()
        return sum(
            master.nbytes * ((master.grad is None) + 2 * (master not in self._adamw.state)) for master in masters
        )

    def state(self) -> dict[str, Tensor]:
        """The master weights and AdamW's moments, as `kind/parameter name`."""
        return {
            f"{kind}/{name}": tensor
            for name, master in self._policy.masters.items()
            for kind, tensor in {"weight": master, **self._adamw.state.get(master, {})}.items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            kind, name = key.split("/", 1)
            master = self._policy.masters[name]
            if kind == "weight":
                master.copy_(tensor)
            else:
                self._adamw.state[master][kind] = tensor.to(master.device, copy=True)
        self._policy.refresh()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Accumulate in fp32: a bf16 sum would depend on the micro-batch split."""
    if parameter.grad is not None:
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        if master.is_cpu and master.ndim > 1:  # there, adding across precisions would make a whole converted copy
            for rows, block in fp32_blocks(parameter.grad):
                master.grad[rows].add_(block)
        else:
            master.grad.add_(parameter.grad)
        parameter.grad = None
