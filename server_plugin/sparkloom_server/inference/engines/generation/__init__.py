"""Generating text, with causal and with encoder-decoder models.

`sampling` picks tokens and decides when a sequence ends. One of two loops runs the model: `running_batch`
where it fits, and otherwise transformers' own, in `fixed_batches`. `scheduling` chooses between them.
The running batch reads prompts with `prefill` into the `prefix_cache`, and writes in a `slot_cache`.
"""
