"""One two-layer Llama for both tasks with tools."""

from pathlib import Path
from random import Random

from lab.pretraining import BATCH, example, pretrained, trained_tokenizer, write_problems
from lab.tool_tasks import CALL_TOKENS, CHAT_TEMPLATE, TOOL_TASKS

_STEPS = 1200
_TOOLS = {"directory": "find", "guessing": "guess"}  # The chat template starts a prompt with the tool's name.


def build(folder: Path) -> None:
    """Writes `model/`, and a folder of problems for each task."""
    random, texts = Random("tools"), []
    for name, task in TOOL_TASKS.items():
        problems = write_problems(task, folder / name, random)
        for problem, _ in random.choices(problems, k=_STEPS * BATCH // len(TOOL_TASKS)):
            prompt, response = example(task, problem, random)
            texts.append((f"{_TOOLS[name]}: {prompt}", response))
    tokenizer = trained_tokenizer(random.sample(texts, 5000))
    tokenizer.add_tokens(CALL_TOKENS)
    tokenizer.chat_template = CHAT_TEMPLATE
    model = pretrained(tokenizer, texts, random)
    tokenizer.save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")
