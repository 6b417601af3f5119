"""A prompt's hidden state half way through the model, at its last token."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfcast.models.patching import replaced_forwards
from selfcast.models.policy import Policy
from selfcast.models.prefix_tree import PrefixTree
from selfcast.models.tree_attention import split_prompts, tree_attention, tree_hidden_states


@torch.inference_mode()
def prompt_states(policy: Policy, prompts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
    """On the tuned path the later layers do not run, and a prefix that prompts share is computed once."""
    depth, model = (policy.geometry.layers + 1) // 2, policy.model
    if not policy.tuned:
        runs = (model(torch.tensor([prompt], device=policy.device), output_hidden_states=True) for prompt in prompts)
        return np.stack([run.hidden_states[depth][0, -1].float().cpu().numpy() for run in runs])
    states = torch.empty(len(prompts), policy.geometry.width)
    with replaced_forwards(dict.fromkeys(model.base_model.layers[depth:], _unchanged)):
        for batch in split_prompts(prompts, policy):
            tree = PrefixTree.of([prompts[index] for index in batch])
            hidden = tree_hidden_states(model, tree, tree_attention(tree, policy))
            states[batch] = hidden[[int(path[-1]) for path in tree.paths]].float().cpu()
    return states.numpy()


def _unchanged(states: Tensor, *_: object, **__: object) -> Tensor:
    return states
