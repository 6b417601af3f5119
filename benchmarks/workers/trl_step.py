"""The same steps through TRL's GRPOTrainer, with fp32 weights and bf16 autocast unless the job says otherwise."""

import time
from pkgutil import resolve_name
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import rewards
from benchmarks.workers.job import serve


def work(job: dict[str, Any]) -> dict[str, Any]:
    config, options = job["config"], job["trl"]
    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
            if config["steps"] == 1:  # A first step lacks AdamW's moments, which every later one has in memory.
                for parameter in model.parameters():
                    parameter.grad = torch.zeros_like(parameter)
                optimizer.step()
                optimizer.zero_grad()

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.started)

    settings = {
        "output_dir": config["out"] + "-trl",
        "max_steps": config["steps"],
        "num_generations": config["samples"],
        "max_completion_length": config["max_new_tokens"],
        "gradient_accumulation_steps": config["problems_per_step"]
        * config["samples"]
        // options["per_device_train_batch_size"],
        "learning_rate": 1e-6,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.1,
        "epsilon_high": 0.28,
        "shuffle_dataset": False,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": "float32"},
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    environment = config.get("tools", {}).get("environment")
    trainer = GRPOTrainer(
        model=config["model"],
        reward_funcs=getattr(rewards, config["reward"]["function"].partition(":")[2]),
        args=GRPOConfig(**settings | options),
        train_dataset=Dataset.from_list(job["rows"]),
        callbacks=[Clock()],
        environment_factory=environment and resolve_name(environment),
    )
    trainer.train()
    lines = [line for line in trainer.state.log_history if "completions/mean_length" in line]
    rollouts = config["problems_per_step"] * config["samples"]
    return {
        "seconds": seconds,
        "tokens": [line["completions/mean_length"] * rollouts for line in lines],
        "tool_calls": [line.get("tools/call_frequency", 0) * rollouts for line in lines],
        "tool_errors": [line.get("tools/failure_frequency", 0) for line in lines],
    }


if __name__ == "__main__":
    serve(work)
