"""Run under torchrun: makes each case's updates on all ranks, and saves the gradients and the weights."""

import sys
from dataclasses import asdict, replace

import torch

from selfcast import Config
from selfcast.distributed import ranks
from selfcast.distributed.joining import joined
from selfcast.learning.learner import Learner
from selfcast.models.description import describe_model
from selfcast.models.policy import Policy
from selfcast.models.sharded_policy import ShardedPolicy

CPU = torch.device("cpu")


def updates(settings, examples, dtype):
    config = Config(data="-", **settings)
    arguments = describe_model(config.model), CPU, dtype, True, config.lora
    policy = ShardedPolicy(*arguments, lockstep=config.compute.reshard) if ranks.count() > 1 else Policy(*arguments)
    learner, gradients = Learner(policy, config), []
    step = learner.optimizer.step

    def recording_step(lr):
        own = [master.grad for master in policy.masters.values()]
        gradients.append(torch.cat([(one.full_tensor() if ranks.count() > 1 else one).flatten() for one in own]))
        return step(lr)

    learner.optimizer.step = recording_step
    start = torch.cat([weight.flatten() for _, weight in policy.weights(torch.float32)])
    results = []
    for _ in range(2):
        policy.gather()  # as sampling does
        policy.release()
        results.append(asdict(learner.reinforce(examples, lr=1e-3)))
    learner.imitate([replace(one, advantage=1.0, sampler_logprobs=None) for one in examples[:1]], lr=1e-3, updates=2)
    change = torch.cat([weight.flatten() for _, weight in policy.weights(torch.float32)]) - start
    policy.gather()
    viewed = {name: one.detach().clone() for name, one in policy.parameters.items()}
    assert all(torch.equal(one, policy.whole(name, dtype)) for name, one in viewed.items())
    return {"gradients": gradients, "change": change, "updates": results}


if __name__ == "__main__":
    with joined(CPU, 120):
        found = {name: updates(*case) for name, case in torch.load(sys.argv[1], weights_only=False).items()}
        ranks.lead(lambda: torch.save(found, sys.argv[2]))
