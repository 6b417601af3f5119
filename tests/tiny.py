"""Tiny randomly initialised models, and plain transformers code to compare ours with."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from selfcast import Group, Plan, Trajectory
from selfcast.forecasts.format import PROMPT
from selfcast.models.description import describe_model
from selfcast.models.policy import Policy
from selfcast.tasks.grading.graders import ANSWER_FORMAT

BOS, EOS, TURN_END = 0, 1, 2
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is false %} quick{% endif %}{% endif %}"
)
CPU = torch.device("cpu")


def make_tokenizer(chat):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROMPT, "{problem}\n\n" + ANSWER_FORMAT["math"], "What is user assistant"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = CHAT_TEMPLATE if chat else None
    return wrapped


def make_config(architecture, ends=(EOS, TURN_END), **overrides):
    sizes = {
        "vocab_size": 430,  # larger than the tokenizer and not a round number, as real ones are
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.15,
        "sliding_window": None,
    }
    tokens = {"bos_token_id": BOS, "eos_token_id": list(ends), "pad_token_id": None}
    return AutoConfig.for_model(architecture, **sizes | tokens | overrides)


def make_model(folder, architecture="llama", *, chat=True, **overrides):
    return save_model(folder, make_config(architecture, **overrides), chat=chat)


def save_model(folder, config, kind=AutoModelForCausalLM, chat=True):
    torch.manual_seed(0)
    kind.from_config(config).save_pretrained(folder)
    make_tokenizer(chat).save_pretrained(folder)
    return str(folder)


def load_policy(folder, dtype=torch.float32, device=CPU, **options):
    return Policy(describe_model(str(folder)), device, dtype, **options)


def load_plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def drain(sampler, tickets):
    """Poll until these requests have finished, and return their completions in order. No others may be in flight."""
    finished, wanted = {}, set(tickets)
    while len(finished) < len(wanted):
        polled = sampler.poll()
        if not polled or not wanted.issuperset(polled):
            raise ValueError("drain needs the tickets of exactly the requests that are in flight")
        finished |= polled
    return [finished[ticket] for ticket in tickets]


def complete(sampler, requests, distribution):
    return drain(sampler, sampler.submit(requests, distribution))


def rewarded(*rewards, group=0):
    """A group with these rewards, and nothing else of interest."""
    return Group(
        Plan(group, None, len(rewards)), [Trajectory(group, [5], [6], "", "end", reward=one) for one in rewards]
    )


@contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


def random_tokens(rng, count):
    return [rng.randrange(3, 400) for _ in range(count)]


def restricted_logprobs(logits, response, allowed, temperature=1.0, top_p=1.0):
    """Each response token's log-probability, one position at a time, from the logits that precede it."""
    result = []
    for position, token in enumerate(response):
        scores = logits[position].float() / temperature
        if position in allowed:
            bits = np.unpackbits(np.frombuffer(allowed[position], np.uint8), bitorder="little")[: len(scores)]
            scores = scores.masked_fill(torch.from_numpy(bits == 0), -torch.inf)
        if top_p < 1:
            ranked, order = scores.detach().softmax(-1).sort(descending=True)
            scores = scores.index_fill(0, order[ranked.cumsum(0) - ranked >= top_p], -torch.inf)
        result.append(scores.log_softmax(-1)[token])
    return torch.stack(result)


def plain_logprobs(model, prompt, completion, **distribution):
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *completion.tokens]])).logits[0, len(prompt) - 1 :]
    logprobs = restricted_logprobs(logits, completion.tokens, completion.allowed, **distribution)
    logprobs[list(completion.inserted)] = 0
    return logprobs.tolist()


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def without_times(metrics):
    return [{name: value for name, value in line.items() if not name.endswith("seconds")} for line in metrics]
