"""One task's model on a device, driven as the server drives it."""

from contextlib import contextmanager

import torch

from sparkloom_protos.v1.inference_pb2 import InferenceOptions
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.evaluation.tallies import tally_examples
from sparkloom_server.executor.device import configure_gpu
from sparkloom_server.inference.loaded import with_engine
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.tasks.registry import task_class
from sparkloom_server.tasks.text.local_backend import LocalBackend


class OnDevice:
    def __init__(self, kind, folder, device, precision="fp32", **spec):
        configure_gpu()
        task = task_class(kind)(getattr(Task(**{kind: spec}), kind), ModelFolder.on_disk(folder, None), None)
        task.settle_pretrained()
        self.task, self.engine = with_engine(task, torch.device(device), precision)

    @torch.inference_mode()
    def predict(self, rows, **options):
        predictor = self.task.predictor(InferenceOptions(**options))
        return predictor.answers(
            LocalBackend(self.task, self.engine), rows.select(predictor.roles[: predictor.required])
        ).values.to_pylist()

    def evaluate(self, rows):
        examples = self.task.encode_for_evaluation(rows).examples
        return self.task.metrics(tally_examples(self.task, self.engine, examples))


@contextmanager
def passes_of(module):
    """The number of rows in each of its outputs."""
    rows = []

    def note(_module, _inputs, output):
        rows.append(len(output if isinstance(output, torch.Tensor) else output[0]))

    with module.register_forward_hook(note):
        yield rows
