"""A backend with no torch, no tokenizer and no files, whose answers follow from what it is asked."""

import numpy as np
import pyarrow as pa

from sparkloom_server.models.backend import Answers, Choice

REFUSED = "The server refused this row."


class Scripted:
    """It fails a row that says "bad"."""

    def __init__(self):
        self.asked = []

    def generate(self, request):
        """Says the prompt again."""
        return self._answers(request, lambda text: [{"text": text, "finish_reason": "stop"}], [])

    def choose(self, request):
        """Takes the choice that the prompt names most often."""

        def choice(text):
            counts = np.array([text.count(each) for each in request.options.choices])
            return Choice(int(counts.argmax()), counts / counts.sum() if counts.any() else None)

        return self._answers(request, choice, None)

    def embed(self, inputs, options):
        """Counts the letters a, b and c."""
        texts = [options.prompt + text for text in inputs.to_pylist()]
        vectors = [None if text == "bad" else list(map(text.count, "abc")) for text in texts]
        return Answers(pa.array(vectors, pa.list_(pa.float32())), errors=_errors(texts))

    def _answers(self, request, answer, failed):
        self.asked.append(request)
        texts = request.texts or [str(chat[-1]["content"]) for chat in request.chats]
        return Answers([failed if text == "bad" else answer(text) for text in texts], errors=_errors(texts))


def _errors(texts):
    return [REFUSED if text == "bad" else None for text in texts]
