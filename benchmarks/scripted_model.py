"""A model that is wired to call a tool until its last result, so that two trainers get the same kind of rollouts.

No small model calls tools reliably. This one costs as much to run as a trained one of its shape.
"""

from itertools import product
from math import ceil
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.environments import DONE
from benchmarks.random_models import SHAPES
from selfcast.models.patching import without_progress_bars

FEWEST_WORDS, MOST_WORDS = 16, 48  # A turn has so many random words, each number being equally likely.
_CALL = '<tool_call>\n{"name": "advance", "arguments": {"steps": 1}}\n</tool_call>'
_START, _END = "<|im_start|>", "<|im_end|>"
_CHOICES = 16  # Each place in a turn has so many words of its own, so that rollouts share no tokens.
_VOCABULARY = 49_152  # It is SmolLM2's.


def write_scripted_model(folder: Path, layers: int, chat_template: str, texts: list[str]) -> str:
    """SmolLM2-135M's shape with so many of its 30 layers, and a like share of its vocabulary.

    The words of `texts` and of the template are one token each, as they mostly are for a real tokenizer.
    """
    spellings = [" q" + "".join(letters) for letters in product(ascii_lowercase, repeat=3)][: MOST_WORDS * _CHOICES]
    tokenizer = _tokenizer(chat_template, [*texts, *spellings])
    shape = SHAPES["135m-large-vocabulary"] | {"num_hidden_layers": layers}
    shape["vocab_size"] = max(len(tokenizer), ceil(_VOCABULARY * layers / 30))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=tokenizer.eos_token_id)
    )
    words = torch.tensor(tokenizer.encode("".join(spellings))).view(MOST_WORDS, _CHOICES)
    _wire(model, words, *tokenizer.convert_tokens_to_ids([_CALL, _END, DONE]))
    with without_progress_bars():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _tokenizer(chat_template: str, texts: list[str]) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[_START, _END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([chat_template.replace("\\n", "\n"), *texts], trainer)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_START)
    wrapped.add_tokens([_CALL, DONE])
    wrapped.chat_template = chat_template
    return wrapped


@torch.no_grad()
def _wire(model: torch.nn.Module, words: torch.Tensor, call: int, end: int, done: int) -> None:
    """A token's embedding names its state, and the output layer gives the tokens that may follow that state."""
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.mul_(1e-4)  # The layers run, but hardly change the state.
    last, called, other, is_done, saw_done = range(MOST_WORDS - 1, MOST_WORDS + 4)
    states = torch.full((len(weights["lm_head.weight"]),), other)
    states[words], states[call], states[done] = torch.arange(MOST_WORDS)[:, None], called, is_done
    weights["model.embed_tokens.weight"].zero_().scatter_(1, states[:, None], 1)

    head = weights["lm_head.weight"].zero_()  # The last normalisation turns a weight of 1 into a logit of 24.
    head[words[: MOST_WORDS - FEWEST_WORDS + 1], other] = 1
    head[words[1:], torch.arange(last)[:, None]] = 1
    head[call, last], head[end, last], head[end, called] = 3, 2, 1
    head[call, saw_done] = -100

    # One head attends evenly to all tokens, and so tells whether any of them is the tool's last result.
    _query, value, output = (weights[f"model.layers.0.self_attn.{name}_proj.weight"].zero_() for name in "qvo")
    value[0, is_done], output[saw_done, 0] = 1, 1
