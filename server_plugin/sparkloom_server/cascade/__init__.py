"""A small student that answers in a large model's place, as far as a random sample vouches for it."""
