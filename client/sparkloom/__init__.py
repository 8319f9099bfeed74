"""Fine-tune and run Hugging Face models on a Spark cluster, from a client with no torch and no JVM."""

from sparkloom.cascade_report import CascadeReport
from sparkloom.cascades import CascadeJob, CascadeOptions
from sparkloom.comparison import Comparison
from sparkloom.connection import connect
from sparkloom.data.media import image_folder
from sparkloom.data.prompts import prompt
from sparkloom.data.tables import HubDataset
from sparkloom.display.shortfalls import PredictionWarning
from sparkloom.evaluation import Evaluation, EvaluationWarning
from sparkloom.inference_options import EvaluateOptions, PredictOptions
from sparkloom.job import Job, TrainingWarning
from sparkloom.loom import Loom
from sparkloom.memory_plan import MemoryPlan
from sparkloom.mistakes import MistakeOptions
from sparkloom.model import Model
from sparkloom.options.lora import LoRA
from sparkloom.options.optimizers import SGD, Adafactor, Adam, AdamW, Optimizer
from sparkloom.options.strategies import AllReduce, DiLoCo, FedAdam, FedAvg, Strategy
from sparkloom.scoring import ScoreOptions, ScoringJob, ScoringWarning
from sparkloom.search.chunks import ChunkOptions
from sparkloom.search.metrics import search_metrics
from sparkloom.search.options import DuplicateOptions, NearestOptions
from sparkloom.sweeps import Sweep
from sparkloom.tasks import TASKS as _TASKS
from sparkloom.tasks.base import Task
from sparkloom.tasks.custom_task import CustomTask
from sparkloom.tasks.language_models import CausalLM, Preference, Seq2Seq
from sparkloom.tasks.media import ImageClassification, ImageEmbedding, ObjectDetection, SpeechRecognition
from sparkloom.tasks.sentence_models import Embedding, Reranking
from sparkloom.tasks.students import ProbeClassification
from sparkloom.tasks.text import (
    MaskedLM,
    QuestionAnswering,
    TextClassification,
    TokenClassification,
    ZeroShotClassification,
)
from sparkloom.training_options import TrainOptions
from sparkloom_protos import __version__
from sparkloom_protos.errors import (
    BudgetError,
    BusyError,
    CorruptFileError,
    DataError,
    EndpointError,
    JobCancelledError,
    NotAllowedError,
    NotBetterError,
    NotFoundError,
    PlanError,
    SetupError,
    SparkloomError,
    StoreError,
    TooManyFailedError,
    TrainingError,
    UnreachableError,
    UserCodeError,
    WaitTimeoutError,
)

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "AllReduce",
    "BudgetError",
    "BusyError",
    "CascadeJob",
    "CascadeOptions",
    "CascadeReport",
    "CausalLM",
    "ChunkOptions",
    "Comparison",
    "CorruptFileError",
    "CustomTask",
    "DataError",
    "DiLoCo",
    "DuplicateOptions",
    "Embedding",
    "EndpointError",
    "EvaluateOptions",
    "Evaluation",
    "EvaluationWarning",
    "FedAdam",
    "FedAvg",
    "HubDataset",
    "ImageClassification",
    "ImageEmbedding",
    "Job",
    "JobCancelledError",
    "LoRA",
    "Loom",
    "MaskedLM",
    "MemoryPlan",
    "MistakeOptions",
    "Model",
    "NearestOptions",
    "NotAllowedError",
    "NotBetterError",
    "NotFoundError",
    "ObjectDetection",
    "Optimizer",
    "PlanError",
    "PredictOptions",
    "PredictionWarning",
    "Preference",
    "ProbeClassification",
    "QuestionAnswering",
    "Reranking",
    "ScoreOptions",
    "ScoringJob",
    "ScoringWarning",
    "Seq2Seq",
    "SetupError",
    "SparkloomError",
    "SpeechRecognition",
    "StoreError",
    "Strategy",
    "Sweep",
    "Task",
    "TextClassification",
    "TokenClassification",
    "TooManyFailedError",
    "TrainOptions",
    "TrainingError",
    "TrainingWarning",
    "UnreachableError",
    "UserCodeError",
    "WaitTimeoutError",
    "ZeroShotClassification",
    "__version__",
    "connect",
    "image_folder",
    "prompt",
    "search_metrics",
]

# Every task and strategy is exported. Listing one above as well lets type checkers and editors see it.
for _class in (*_TASKS.values(), *Strategy._kinds().values()):
    if _class.__name__ not in __all__:
        globals()[_class.__name__] = _class
        __all__.append(_class.__name__)
