"""The tasks, and `TASKS`, which finds each by its name on the command line."""

from sparkloom.tasks.base import Task
from sparkloom.tasks.causal_lm import CausalLM
from sparkloom.tasks.custom_task import CustomTask
from sparkloom.tasks.embedding import Embedding
from sparkloom.tasks.image_classification import ImageClassification
from sparkloom.tasks.masked_lm import MaskedLM
from sparkloom.tasks.object_detection import ObjectDetection
from sparkloom.tasks.seq2seq import Seq2Seq
from sparkloom.tasks.text_classification import TextClassification
from sparkloom.tasks.token_classification import TokenClassification

TASKS: dict[str, type[Task]] = {task._kind.replace("_", "-"): task for task in Task.__subclasses__()}

__all__ = [
    "TASKS",
    "CausalLM",
    "CustomTask",
    "Embedding",
    "ImageClassification",
    "MaskedLM",
    "ObjectDetection",
    "Seq2Seq",
    "Task",
    "TextClassification",
    "TokenClassification",
]
