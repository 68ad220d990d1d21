"""Random conversations, and chat formats of every kind."""

import json
import random
import re
from functools import cache
from pathlib import Path

import tokenizers
import transformers
import trl

from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.text.pretrained_tokenizer import PretrainedTokenizer

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weigh",
            "description": "The mass of a fruit.",
            "parameters": {
                "type": "object",
                "properties": {"fruit": {"type": "string", "description": "Its name."}},
                "required": ["fruit"],
            },
        },
    }
]
# Of the kind that RWKV's Hugging Face repositories have: no control token ends a turn.
RWKV_LIKE = """{{ bos_token }}{% for m in messages %}
{% set words = m.content.split('</think>')[-1] if m.role == 'assistant' else m.content %}
{{ m.role | capitalize }}: {{ words | trim }}{{ '\n\n' }}{% endfor %}
{% if add_generation_prompt %}Assistant:{% if enable_thinking is defined %}
{{ ' <think' if enable_thinking else ' <think>\n</think>' }}{% endif %}{% endif %}"""
_CONTROL = "<[|\uff5c][^<>\\s'\"]+>|<\\w+\\|>|<\\w+_of_turn>|\\[/?[A-Z_]{4,}\\]"


def call(fruit, **fields):
    function = {"name": "weigh", "arguments": {"fruit": fruit}}
    calls = [{"id": "abcdefghi", "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def result(words):
    return {"role": "tool", "content": words, "tool_call_id": "abcdefghi", "name": "weigh"}


def user(words):
    return {"role": "user", "content": words}


def assistant(words, **fields):
    return {"role": "assistant", "content": words} | fields


def random_conversation(seed, tools=True):
    """Every text is unlike the others: Qn asks, Tn thinks, An answers, Fn calls and Rn returns."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": "Be brief."}] * (rng.random() < 0.4)
    for number in range(0, 2 * rng.randint(1, 3), 2):
        messages.append(user(rng.choice(["Q{}?", "Q{}\n\n二?"]).format(number)))
        replies = [assistant(rng.choice(["A{}.", "A{}\n\nb。"]).format(number))]
        if tools and rng.random() < 0.4:
            replies[:0] = [call(f"F{number + 1}"), result(f"R{number}")]
        for offset, reply in enumerate(replies[::-2]):
            thought, form = f"T{number + offset}.", rng.random()
            if form < 0.3:
                reply["reasoning_content"] = thought
            elif form < 0.6:
                reply["content"] = f"<think>\n{thought}\n</think>\n\n{reply['content']}".strip()
            if rng.random() < 0.2:
                reply["loss"] = False
        messages += replies
    messages[-1].pop("loss", None)
    return {"messages": messages, "tools": json.dumps(TOOLS) if tools and seed % 2 else None}


@cache
def hugging_face_tokenizer(name):
    """For one of TRL's templates: a small BPE, which merges across the template's boundaries."""
    template = (Path(trl.__path__[0]) / f"chat_templates/{name}.jinja").read_text()
    inner = tokenizers.ByteLevelBPETokenizer()
    words = "assistant\n\n<think>\n\n</think>\n\nA0.\n\nAssistant: user\n"
    inner.train_from_iterator([words] * 4, vocab_size=300, show_progress=False)
    inner.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(_CONTROL, template)))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def hugging_face_format(name, **settings):
    return ChatFormat(PretrainedTokenizer(hugging_face_tokenizer(name)), "chat", 2, **settings)
