from sparkloom_protos.v1 import models_pb2 as _models_pb2
from sparkloom_protos.v1 import training_pb2 as _training_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ModelCall(_message.Message):
    __slots__ = ("model", "arguments", "options", "method", "reported")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REPORTED_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    arguments: _containers.RepeatedScalarFieldContainer[bytes]
    options: InferenceOptions
    method: str
    reported: bool
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., arguments: _Optional[_Iterable[bytes]] = ..., options: _Optional[_Union[InferenceOptions, _Mapping]] = ..., method: _Optional[str] = ..., reported: bool = ...) -> None: ...

class InferenceOptions(_message.Message):
    __slots__ = ("batch_size", "all_scores", "logits", "threshold", "token_ids", "logits_to_keep", "precision", "details", "prompt", "truncate_dim", "language", "max_new_tokens", "min_new_tokens", "max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams", "length_penalty", "early_stopping", "repetition_penalty", "no_repeat_ngram_size", "stop_strings", "eos_token_id", "suppress_tokens", "forced_bos_token_id", "num_return_sequences", "seed", "continue_final_message", "chat_template_kwargs", "max_input_length", "max_image_size", "chat", "template", "system", "examples", "choices", "text_only", "schema")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALL_SCORES_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_TO_KEEP_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_DIM_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DO_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    NUM_BEAMS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    EARLY_STOPPING_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    SUPPRESS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FORCED_BOS_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_RETURN_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    MAX_INPUT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    TEXT_ONLY_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    all_scores: bool
    logits: bool
    threshold: float
    token_ids: bool
    logits_to_keep: int
    precision: str
    details: bool
    prompt: str
    truncate_dim: int
    language: str
    max_new_tokens: int
    min_new_tokens: int
    max_length: int
    min_length: int
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    num_beams: int
    length_penalty: float
    early_stopping: bool
    repetition_penalty: float
    no_repeat_ngram_size: int
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    eos_token_id: _containers.RepeatedScalarFieldContainer[int]
    suppress_tokens: _containers.RepeatedScalarFieldContainer[int]
    forced_bos_token_id: int
    num_return_sequences: int
    seed: int
    continue_final_message: bool
    chat_template_kwargs: str
    max_input_length: int
    max_image_size: int
    chat: bool
    template: str
    system: str
    examples: str
    choices: _containers.RepeatedScalarFieldContainer[str]
    text_only: bool
    schema: str
    def __init__(self, batch_size: _Optional[int] = ..., all_scores: bool = ..., logits: bool = ..., threshold: _Optional[float] = ..., token_ids: bool = ..., logits_to_keep: _Optional[int] = ..., precision: _Optional[str] = ..., details: bool = ..., prompt: _Optional[str] = ..., truncate_dim: _Optional[int] = ..., language: _Optional[str] = ..., max_new_tokens: _Optional[int] = ..., min_new_tokens: _Optional[int] = ..., max_length: _Optional[int] = ..., min_length: _Optional[int] = ..., do_sample: bool = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., num_beams: _Optional[int] = ..., length_penalty: _Optional[float] = ..., early_stopping: bool = ..., repetition_penalty: _Optional[float] = ..., no_repeat_ngram_size: _Optional[int] = ..., stop_strings: _Optional[_Iterable[str]] = ..., eos_token_id: _Optional[_Iterable[int]] = ..., suppress_tokens: _Optional[_Iterable[int]] = ..., forced_bos_token_id: _Optional[int] = ..., num_return_sequences: _Optional[int] = ..., seed: _Optional[int] = ..., continue_final_message: bool = ..., chat_template_kwargs: _Optional[str] = ..., max_input_length: _Optional[int] = ..., max_image_size: _Optional[int] = ..., chat: bool = ..., template: _Optional[str] = ..., system: _Optional[str] = ..., examples: _Optional[str] = ..., choices: _Optional[_Iterable[str]] = ..., text_only: bool = ..., schema: _Optional[str] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("model", "data", "columns", "precision", "batch_size", "generate", "max_length", "by", "tags")
    class ColumnsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GENERATE_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    data: _training_pb2.Table
    columns: _containers.ScalarMap[str, str]
    precision: str
    batch_size: int
    generate: InferenceOptions
    max_length: int
    by: str
    tags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., data: _Optional[_Union[_training_pb2.Table, _Mapping]] = ..., columns: _Optional[_Mapping[str, str]] = ..., precision: _Optional[str] = ..., batch_size: _Optional[int] = ..., generate: _Optional[_Union[InferenceOptions, _Mapping]] = ..., max_length: _Optional[int] = ..., by: _Optional[str] = ..., tags: _Optional[_Iterable[str]] = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("metrics", "counts", "classes", "confusion", "warnings", "slices", "origin")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    CONFUSION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.ScalarMap[str, float]
    counts: _containers.ScalarMap[str, int]
    classes: _containers.RepeatedCompositeFieldContainer[ClassReport]
    confusion: _containers.RepeatedCompositeFieldContainer[Confusion]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    slices: _containers.RepeatedCompositeFieldContainer[EvaluatedSlice]
    origin: Origin
    def __init__(self, metrics: _Optional[_Mapping[str, float]] = ..., counts: _Optional[_Mapping[str, int]] = ..., classes: _Optional[_Iterable[_Union[ClassReport, _Mapping]]] = ..., confusion: _Optional[_Iterable[_Union[Confusion, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., slices: _Optional[_Iterable[_Union[EvaluatedSlice, _Mapping]]] = ..., origin: _Optional[_Union[Origin, _Mapping]] = ...) -> None: ...

class EvaluatedSlice(_message.Message):
    __slots__ = ("value", "evaluation")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    value: str
    evaluation: Evaluation
    def __init__(self, value: _Optional[str] = ..., evaluation: _Optional[_Union[Evaluation, _Mapping]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("fingerprint", "by", "options", "at", "person")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    PERSON_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    by: str
    options: str
    at: float
    person: str
    def __init__(self, fingerprint: _Optional[str] = ..., by: _Optional[str] = ..., options: _Optional[str] = ..., at: _Optional[float] = ..., person: _Optional[str] = ...) -> None: ...

class SmallInput(_message.Message):
    __slots__ = ("model", "size_bytes", "partitions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PARTITIONS_FIELD_NUMBER: _ClassVar[int]
    model: _models_pb2.ModelRef
    size_bytes: int
    partitions: int
    def __init__(self, model: _Optional[_Union[_models_pb2.ModelRef, _Mapping]] = ..., size_bytes: _Optional[int] = ..., partitions: _Optional[int] = ...) -> None: ...

class ClassReport(_message.Message):
    __slots__ = ("label", "precision", "recall", "f1", "support")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    F1_FIELD_NUMBER: _ClassVar[int]
    SUPPORT_FIELD_NUMBER: _ClassVar[int]
    label: str
    precision: float
    recall: float
    f1: float
    support: int
    def __init__(self, label: _Optional[str] = ..., precision: _Optional[float] = ..., recall: _Optional[float] = ..., f1: _Optional[float] = ..., support: _Optional[int] = ...) -> None: ...

class Confusion(_message.Message):
    __slots__ = ("truth", "predicted", "count")
    TRUTH_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    truth: int
    predicted: int
    count: int
    def __init__(self, truth: _Optional[int] = ..., predicted: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...
