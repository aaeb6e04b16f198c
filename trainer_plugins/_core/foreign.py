"""Names other libraries' types for annotations, since importing them would take seconds."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

Function = Callable[..., object]  # whose arguments and result we only pass on
Method = Callable[..., Any]  # a library's, whose result we read

if TYPE_CHECKING:
    from accelerate import Accelerator as Accelerator
    from datasets import Dataset as Dataset
    from transformers import EvalPrediction as EvalPrediction
    from transformers import PretrainedConfig as PretrainedConfig
    from transformers import PreTrainedModel as PreTrainedModel
    from transformers import Trainer as Trainer
    from transformers import TrainerControl as TrainerControl
    from transformers import TrainerState as TrainerState
    from transformers import TrainingArguments as TrainingArguments
    from transformers.trainer_callback import CallbackHandler as CallbackHandler
else:
    Accelerator = Dataset = EvalPrediction = PretrainedConfig = PreTrainedModel = object
    Trainer = TrainerControl = TrainerState = TrainingArguments = CallbackHandler = object
