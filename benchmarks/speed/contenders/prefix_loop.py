"""Hand-written transformers loops that compute a shared prefix once, in fp32, with a thread a core."""

import copy
from functools import cache, partial
from os.path import commonprefix

import torch
import transformers

from benchmarks.speed import plain
from benchmarks.speed.work import CHAT_MODEL, PROMPT_NEW_TOKENS, WORKERS, Entry, measure


@cache
def loaded():
    return transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32).eval()


@torch.inference_mode()
def answer(batch_size, chats):
    """Each batch gets a copy of the prefix's cache. Padding goes between the prefix and a question."""
    tokenizer, model, texts = plain.tokenizer_of(CHAT_MODEL), loaded(), {}
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    prefix = torch.tensor([commonprefix([prompt[:-1] for prompt in prompts])])  # noqa: RUF071
    shared = model.model(prefix, use_cache=True).cache
    rests = [prompt[prefix.shape[1] :] for prompt in prompts]
    for rows in plain.by_length(rests, batch_size):
        own, start, copied = (
            plain.padded(tokenizer, rests, rows),
            prefix.expand(len(rows), -1),
            copy.deepcopy(shared),
        )
        copied.batch_repeat_interleave(len(rows))
        ids = torch.cat([start, own["input_ids"]], 1)
        mask = torch.cat([torch.ones_like(start), own["attention_mask"]], 1)
        written = model.generate(ids, attention_mask=mask, cache=copied, max_new_tokens=PROMPT_NEW_TOKENS)
        texts.update(
            zip(
                rows,
                tokenizer.batch_decode(written[:, ids.shape[1] :], skip_special_tokens=True),
                strict=True,
            )
        )
    return [texts[row] for row in range(len(prompts))]


if __name__ == "__main__":
    torch.set_num_threads(WORKERS)
    measure(
        [
            Entry("Loop with a prefix cache", "prompt", partial(answer, 1)),
            Entry("The same in one batch", "prompt", partial(answer, 32)),
        ]
    )
