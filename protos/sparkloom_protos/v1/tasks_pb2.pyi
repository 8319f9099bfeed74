from sparkloom_protos.v1 import audio_tasks_pb2 as _audio_tasks_pb2
from sparkloom_protos.v1 import text_tasks_pb2 as _text_tasks_pb2
from sparkloom_protos.v1 import user_code_pb2 as _user_code_pb2
from sparkloom_protos.v1 import vision_tasks_pb2 as _vision_tasks_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Task(_message.Message):
    __slots__ = ("text_classification", "token_classification", "causal_lm", "masked_lm", "seq2seq", "embedding", "image_classification", "object_detection", "custom_task", "zero_shot_classification", "reranking", "question_answering", "speech_recognition", "preference", "image_embedding", "probe_classification")
    TEXT_CLASSIFICATION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_CLASSIFICATION_FIELD_NUMBER: _ClassVar[int]
    CAUSAL_LM_FIELD_NUMBER: _ClassVar[int]
    MASKED_LM_FIELD_NUMBER: _ClassVar[int]
    SEQ2SEQ_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    IMAGE_CLASSIFICATION_FIELD_NUMBER: _ClassVar[int]
    OBJECT_DETECTION_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_TASK_FIELD_NUMBER: _ClassVar[int]
    ZERO_SHOT_CLASSIFICATION_FIELD_NUMBER: _ClassVar[int]
    RERANKING_FIELD_NUMBER: _ClassVar[int]
    QUESTION_ANSWERING_FIELD_NUMBER: _ClassVar[int]
    SPEECH_RECOGNITION_FIELD_NUMBER: _ClassVar[int]
    PREFERENCE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    PROBE_CLASSIFICATION_FIELD_NUMBER: _ClassVar[int]
    text_classification: TextClassification
    token_classification: _text_tasks_pb2.TokenClassification
    causal_lm: _text_tasks_pb2.CausalLM
    masked_lm: _text_tasks_pb2.MaskedLM
    seq2seq: _text_tasks_pb2.Seq2Seq
    embedding: _text_tasks_pb2.Embedding
    image_classification: _vision_tasks_pb2.ImageClassification
    object_detection: _vision_tasks_pb2.ObjectDetection
    custom_task: _user_code_pb2.CustomTask
    zero_shot_classification: _text_tasks_pb2.ZeroShotClassification
    reranking: _text_tasks_pb2.Reranking
    question_answering: _text_tasks_pb2.QuestionAnswering
    speech_recognition: _audio_tasks_pb2.SpeechRecognition
    preference: _text_tasks_pb2.Preference
    image_embedding: _vision_tasks_pb2.ImageEmbedding
    probe_classification: ProbeClassification
    def __init__(self, text_classification: _Optional[_Union[TextClassification, _Mapping]] = ..., token_classification: _Optional[_Union[_text_tasks_pb2.TokenClassification, _Mapping]] = ..., causal_lm: _Optional[_Union[_text_tasks_pb2.CausalLM, _Mapping]] = ..., masked_lm: _Optional[_Union[_text_tasks_pb2.MaskedLM, _Mapping]] = ..., seq2seq: _Optional[_Union[_text_tasks_pb2.Seq2Seq, _Mapping]] = ..., embedding: _Optional[_Union[_text_tasks_pb2.Embedding, _Mapping]] = ..., image_classification: _Optional[_Union[_vision_tasks_pb2.ImageClassification, _Mapping]] = ..., object_detection: _Optional[_Union[_vision_tasks_pb2.ObjectDetection, _Mapping]] = ..., custom_task: _Optional[_Union[_user_code_pb2.CustomTask, _Mapping]] = ..., zero_shot_classification: _Optional[_Union[_text_tasks_pb2.ZeroShotClassification, _Mapping]] = ..., reranking: _Optional[_Union[_text_tasks_pb2.Reranking, _Mapping]] = ..., question_answering: _Optional[_Union[_text_tasks_pb2.QuestionAnswering, _Mapping]] = ..., speech_recognition: _Optional[_Union[_audio_tasks_pb2.SpeechRecognition, _Mapping]] = ..., preference: _Optional[_Union[_text_tasks_pb2.Preference, _Mapping]] = ..., image_embedding: _Optional[_Union[_vision_tasks_pb2.ImageEmbedding, _Mapping]] = ..., probe_classification: _Optional[_Union[ProbeClassification, _Mapping]] = ...) -> None: ...

class TextClassification(_message.Message):
    __slots__ = ("text", "label", "text_pair", "problem_type", "max_length", "class_weights", "label_names")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_TYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    text: str
    label: str
    text_pair: str
    problem_type: str
    max_length: int
    class_weights: str
    label_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, text: _Optional[str] = ..., label: _Optional[str] = ..., text_pair: _Optional[str] = ..., problem_type: _Optional[str] = ..., max_length: _Optional[int] = ..., class_weights: _Optional[str] = ..., label_names: _Optional[_Iterable[str]] = ...) -> None: ...

class ProbeClassification(_message.Message):
    __slots__ = ("embedding", "image_embedding", "text", "text_pair", "more_texts", "image", "label")
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    IMAGE_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_PAIR_FIELD_NUMBER: _ClassVar[int]
    MORE_TEXTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    embedding: _text_tasks_pb2.Embedding
    image_embedding: _vision_tasks_pb2.ImageEmbedding
    text: str
    text_pair: str
    more_texts: _containers.RepeatedScalarFieldContainer[str]
    image: str
    label: str
    def __init__(self, embedding: _Optional[_Union[_text_tasks_pb2.Embedding, _Mapping]] = ..., image_embedding: _Optional[_Union[_vision_tasks_pb2.ImageEmbedding, _Mapping]] = ..., text: _Optional[str] = ..., text_pair: _Optional[str] = ..., more_texts: _Optional[_Iterable[str]] = ..., image: _Optional[str] = ..., label: _Optional[str] = ...) -> None: ...
