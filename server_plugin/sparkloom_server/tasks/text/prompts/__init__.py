"""From rows to the prompts that a language model reads, and from its answers to typed columns."""
