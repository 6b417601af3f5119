"""A two-layer Llama for a task, pretrained on its writer's solutions, and the task's problems as files."""

import json
from pathlib import Path
from random import Random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lab.tasks import TASKS, Task
from selfcast import Forecast
from selfcast.models.hardware import has_native_bf16

FORECAST_PROMPT = "forecast {problem}"
_STEPS, BATCH, _FORECAST_SHARE = 1500, 48, 0.06
_TRAINING_PROBLEMS, _TEST_PROBLEMS = 30_000, 512


def build(name: str, folder: Path) -> None:
    """Writes `model/` and the task's problems."""
    task, random = TASKS[name], Random(name)
    problems = write_problems(task, folder, random)
    texts = [example(task, problem, random) for problem, _ in random.choices(problems, k=_STEPS * BATCH)]
    tokenizer = trained_tokenizer(texts[:5000])
    model = pretrained(tokenizer, texts, random)
    tokenizer.save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")


def write_problems(task: Task, folder: Path, random: Random) -> list[tuple[str, str]]:
    """Writes `train.jsonl`, whose problems it returns, and `tune.jsonl` and `test.jsonl`, which share none with it."""
    problems = list(dict(task.problem(random) for _ in range(2 * _TRAINING_PROBLEMS)).items())[:_TRAINING_PROBLEMS]
    random.shuffle(problems)
    size = _TEST_PROBLEMS
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in {
        "test": problems[:size],
        "tune": problems[size : 2 * size],
        "train": problems[2 * size :],
    }.items():
        lines = (json.dumps({"problem": problem, "answer": answer}) + "\n" for problem, answer in rows)
        (folder / f"{split}.jsonl").write_text("".join(lines))
    return problems[2 * size :]


def example(task: Task, problem: str, random: Random) -> tuple[str, str]:
    """A prompt and its response. The forecasts are random: they teach the format and nothing about a problem."""
    if random.random() > _FORECAST_SHARE:
        return f"{problem}\n", task.write(problem, random)
    forecast = Forecast(random.sample(task.notions, 1), random.randint(0, 8), random.randint(10, task.limit - 16))
    return FORECAST_PROMPT.format(problem=problem) + "\n<meta>\n", f"</meta>\n{forecast.to_json()}"


def trained_tokenizer(texts: list[tuple[str, str]]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["</s>"], initial_alphabet=alphabet, min_frequency=8, show_progress=False
    )
    tokenizer.train_from_iterator(map("".join, texts), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


class _Muon(torch.optim.Optimizer):
    """Muon, in fp32. PyTorch's works in bf16, which takes most of the time on a processor that emulates it."""

    @torch.no_grad()
    def step(self) -> None:
        [group] = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
            update, tallness = weight.grad.lerp(momentum, 0.95), len(weight) / weight.shape[1]
            wide = (update.T if tallness > 1 else update) / update.norm().clamp(min=1e-7)
            for _ in range(5):  # These Newton-Schulz steps bring all singular values near 1.
                gram = wide @ wide.T
                wide = 3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide
            weight.mul_(1 - 0.05 * group["lr"])
            weight.sub_(wide.T * tallness**0.5 if tallness > 1 else wide, alpha=group["lr"])


def pretrained(tokenizer: PreTrainedTokenizerFast, texts: list[tuple[str, str]], random: Random) -> LlamaForCausalLM:
    torch.manual_seed(0)
    end = tokenizer.eos_token_id
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"bos_token_id": None, "eos_token_id": end}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2048, **sizes, **ends))
    prompts, responses = (tokenizer(list(part))["input_ids"] for part in zip(*texts, strict=True))
    rows = sorted(zip(prompts, responses, strict=True), key=lambda row: len(row[0]) + len(row[1]) + random.gauss(0, 6))
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]  # Like lengths pad little.
    random.shuffle(batches)
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if all(weight is not matrix for matrix in matrices)]
    optimizers = [_Muon(matrices, {"lr": 0.01}), torch.optim.AdamW(others, 0.005, (0.9, 0.98), fused=True)]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(one, lambda step: min((step + 1) / 30, 1, 2 - 2 * step / len(batches)))
        for one in optimizers
    ]
    for step, batch in enumerate(batches):
        labels = [torch.tensor([-100] * len(prompt) + response + [end]) for prompt, response in batch]
        inputs = [torch.tensor([*prompt, *response, end]) for prompt, response in batch]
        pad = torch.nn.utils.rnn.pad_sequence
        with torch.autocast("cpu", enabled=has_native_bf16(torch.device("cpu"))):
            loss = model(pad(inputs, True, end), labels=pad(labels, True, -100), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
        if step % 250 == 0:
            print(f"pretraining step {step} of {len(batches)}: loss {loss.item():.3f}", flush=True)
    return model
