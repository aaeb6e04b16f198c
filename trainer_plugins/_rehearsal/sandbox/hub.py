"""Lets a job go on past its uploads to the Hugging Face Hub, which could not be sent anyway."""

import functools
import inspect
from concurrent.futures import Future
from types import ModuleType
from typing import TYPE_CHECKING

from trainer_plugins._core import stand_ins
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.upstream import IS_XET_AVAILABLE, REFRESH_LOGIN

from ..folder import RunFolder
from .effects import withhold
from .permissions import Host, Permissions

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

# The writes whose callers go on to read the answer, which is empty when a request is withheld.
_WRITES = ("create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder")
_PUSHERS = (
    "transformers.trainer:Trainer",
    "transformers.utils.hub:PushToHubMixin",
    "datasets.arrow_dataset:Dataset",
    "datasets.dataset_dict:DatasetDict",
    "datasets.dataset_dict:IterableDatasetDict",
    "datasets.iterable_dataset:IterableDataset",
    "huggingface_hub.repocard:RepoCard",
)
_SAVERS = (
    "transformers.modeling_utils:PreTrainedModel",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase",
)


class HubUploads:
    """Skips each upload and returns a made-up answer, unless the Hub is an allowed host."""

    def __init__(self, folder: RunFolder, permissions: Permissions) -> None:
        self._folder, self._permissions = folder, permissions

    def install(self, patches: Patches) -> None:
        push = functools.partial(self._write, "push_to_hub")
        pushes = [StandIn(f"{owner}.push_to_hub", push, is_optional=True) for owner in _PUSHERS]
        saves = [StandIn(f"{owner}.save_pretrained", self._save) for owner in _SAVERS]
        # `refresh_hub_login` has done that already, where the new tokens are kept.
        no_refresh = StandIn(REFRESH_LOGIN, lambda refresh, token: token, is_optional=True)
        # From 0.30 to 0.33, the client does not look at the constant that `_in_python` sets.
        no_xet = StandIn(IS_XET_AVAILABLE, lambda is_available: False, is_optional=True)
        stand_ins.install(patches, [*pushes, *saves, no_refresh, no_xet])
        patches.when_imported("huggingface_hub.hf_api", functools.partial(self._in_api, patches))
        patches.when_imported("huggingface_hub.constants", functools.partial(_in_python, patches))

    def _is_withheld(self) -> bool:
        from huggingface_hub import constants

        if self._permissions.allows(hub := Host.of_url(constants.ENDPOINT)):
            return False
        withhold(self._folder, "an upload to the Hub", hub.name)
        return True

    def _save(self, original: Function, /, *args: object, **kwargs: object) -> object:
        if kwargs.get("push_to_hub") and self._is_withheld():
            del kwargs["push_to_hub"]
        return original(*args, **kwargs)

    def _in_api(self, patches: Patches, module: ModuleType) -> None:
        for name in vars(module.HfApi).keys() & _WRITES:
            patches.wrap(module.HfApi, name, functools.partial(self._write, name))
            if inspect.ismethod(bound := vars(module).get(name)):  # as `upload_file` is exported
                patches.set_in_all_modules(name, bound, getattr(bound.__self__, name))

    def _write(self, name: str, original: Function, /, *args: object, **kwargs: object) -> object:
        """Returns what callers go on to read: the repository's name, or a commit."""
        if not self._is_withheld():
            return original(*args, **kwargs)
        if name == "create_repo":
            return _repository_url(str(args[1] if args[1:] else kwargs["repo_id"]))
        if not kwargs.get("run_as_future"):
            return _commit()
        future: Future[CommitInfo] = Future()
        future.set_result(_commit())
        return future


def _repository_url(name: str) -> object:
    from huggingface_hub import constants, hf_api

    repository = name if "/" in name else f"user/{name}"
    return hf_api.RepoUrl(f"{constants.ENDPOINT}/{repository}", constants.ENDPOINT)


def _commit() -> "CommitInfo":
    from huggingface_hub import CommitInfo, constants

    url = f"{constants.ENDPOINT}/user/withheld/commit/{'0' * 40}"
    return CommitInfo(commit_url=url, commit_message="", commit_description="", oid="0" * 40)


def _in_python(patches: Patches, constants: ModuleType) -> None:
    """The native downloaders make requests that we cannot judge, so they may not connect."""
    patches.set(constants, "HF_HUB_DISABLE_XET", True)
    patches.set(constants, "HF_HUB_ENABLE_HF_TRANSFER", False)
