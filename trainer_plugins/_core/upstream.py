"""Lists the private names of other libraries that we hold as text.

A rename upstream would raise nothing here, so tests/core/test_upstream.py looks up each of `PATHS`
on every supported stack. torch's private objects are in `torch_compat.py`.
"""

from typing import Any

PATHS: list[str] = []


def _path(path: str) -> str:
    PATHS.append(path)
    return path


def _name(path: str) -> str:
    return _path(path).replace(":", ".").rpartition(".")[2]


# Private attributes
PREPARE_INPUT = _name("transformers.trainer:Trainer._prepare_input")
PREPARE_INPUTS = _name("transformers.trainer:Trainer._prepare_inputs")
TRAIN_SAMPLER = _name("transformers.trainer:Trainer._get_train_sampler")
GPU_COUNT = _name("transformers.training_args:TrainingArguments._n_gpu")
ATTENTION = _name("transformers.configuration_utils:PretrainedConfig._attn_implementation")
CHOOSE_ATTENTION = _path(
    "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation"
)
SHARED_STATE = _name("accelerate.state:AcceleratorState._shared_state")
PREPARE_BACKEND = _path("accelerate.state:PartialState._prepare_backend")
GATHER = _name("accelerate.utils.operations:_gpu_gather")
SPAWNED_MAIN = _path("torch.multiprocessing.spawn:_wrap")
VALIDATE_FLEX_DEVICE = _path("torch.nn.attention.flex_attention:_validate_device")
NUMBAS_CODE = _path("numba.core.bytecode:get_code_object")
FINGERPRINT_PICKLER = _path("datasets.utils._dill:Pickler.save")
DILLS_GLOBAL_NAMES = _path("dill.detect:nestedglobals")
LOADER_BEGIN = _path("torch.utils.data.dataloader:_BaseDataLoaderIter.__init__")
LOADER_RESET = _path("torch.utils.data.dataloader:_BaseDataLoaderIter._reset")
LOADER_NEXT = _path("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__")
NEXT_INDICES = _path("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index")
SAMPLER_ITERATOR = _name("torch.utils.data.dataloader:_BaseDataLoaderIter._sampler_iter")
FINGERPRINT = _name("datasets.arrow_dataset:Dataset._fingerprint")
ROW_INDICES = _name("datasets.arrow_dataset:Dataset._indices")
FLASH_CHOICES = _name(
    "transformers.modeling_utils:PreTrainedModel._compatible_flash_implementations"
)
HUB_LOGINS = [_path(f"huggingface_hub._login:{n}_login") for n in ("notebook", "interpreter")]
REFRESH_LOGIN = _path("huggingface_hub.utils._auth:_refresh_oauth_token_if_needed")
IS_XET_AVAILABLE = _path("huggingface_hub.utils._runtime:is_xet_available")
LINK_A_DOWNLOAD = _path("huggingface_hub.file_download:_create_symlink")
TORCH_HUB_CHECKOUT = _path("torch.hub:_get_cache_or_reload")
OFFLOAD_HOOK = _name("accelerate.hooks:add_hook_to_module._hf_hook")
_LOOPS = "lightning.pytorch.loops"
LIGHTNING_FIT = _path(f"{_LOOPS}.fit_loop:_FitLoop.run")
LIGHTNING_BEGIN_EPOCH = _path(f"{_LOOPS}.fit_loop:_FitLoop.on_advance_start")
LIGHTNING_EPOCH = _path(f"{_LOOPS}.training_epoch_loop:_TrainingEpochLoop.run")
LIGHTNING_FETCH = _path(f"{_LOOPS}.fetchers:_PrefetchDataFetcher.__next__")
LIGHTNING_LOGGED_STEP = _name(
    f"{_LOOPS}.training_epoch_loop:_TrainingEpochLoop._batches_that_stepped"
)
PRECOMPUTE_LOGPS = _name("trl.trainer.dpo_trainer:DPOTrainer._precompute_ref_logps")

# Functions that we recognise on the call stack
ADD_CALLBACK = _name("transformers.trainer_callback:CallbackHandler.add_callback")
CALL_EVENT = _name("transformers.trainer_callback:CallbackHandler.call_event")
SEND_TO_DEVICE = _name("accelerate.utils.operations:send_to_device")
OLD_SEND_TO_DEVICE = _name("accelerate.utils.operations:send_to_device._send_to_device")
FIND_DEVICE = _name("accelerate.utils.operations:find_device")
DISPATCH_BATCHES = _name("accelerate.data_loader:DataLoaderDispatcher._fetch_batches")
SCATTER_INPUTS = _name("torch.distributed.utils:_recursive_to.to_map")
FETCH_BATCH = _name("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch")
PIN_LOOP = _name("torch.utils.data._utils.pin_memory:_pin_memory_loop")
NEXT_BATCH = _name("torch.utils.data.dataloader:_SingleProcessDataLoaderIter._next_data")
WILL_PIN = _name("torch.utils.data.dataloader:_BaseDataLoaderIter._pin_memory")


def accelerate_state() -> dict[str, Any]:
    """What accelerate's singleton holds, read without creating it: empty until something has."""
    from accelerate import state

    return getattr(getattr(state, "PartialState", state.AcceleratorState), SHARED_STATE)
