"""Keeps a job from changing anything on the Hugging Face Hub."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..._base import stand_ins
from ..._base.notes import note
from ..._base.patching import Patches
from ..._base.stand_ins import StandIn
from ..._base.upstream import HUB_SESSION

# The writes whose callers go on to read the answer. Skipping them is a courtesy, and no guard.
_WRITES = ("create_repo", "create_commit", "upload_file", "upload_folder", "upload_large_folder")
_READING_POSTS = re.compile(r"/api/(.+/paths-info(/[^/]+)?|validate-yaml)$")
_PUSHERS = (
    "transformers.trainer:Trainer",
    "transformers.utils.hub:PushToHubMixin",
    "datasets.arrow_dataset:Dataset",
    "datasets.dataset_dict:DatasetDict",
    "datasets.dataset_dict:IterableDatasetDict",
    "datasets.iterable_dataset:IterableDataset",
)
_SAVERS = (
    "transformers.modeling_utils:PreTrainedModel",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase",
)


def prevent_uploads(patches: Patches) -> None:
    stand_ins.install(
        patches,
        [
            *(StandIn(f"{owner}.push_to_hub", _skip_push, is_optional=True) for owner in _PUSHERS),
            *(StandIn(f"{owner}.save_pretrained", _save_without_a_push) for owner in _SAVERS),
            StandIn(HUB_SESSION, _guarded_session, is_optional=True),
        ],
    )
    patches.when_imported("huggingface_hub.hf_api", functools.partial(_skip_writes, patches))


def _skip_push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    note("push_to_hub() is skipped")
    return _commit("user/skipped")


def _save_without_a_push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("push_to_hub", False):
        note("push_to_hub() is skipped")
    return original(*args, **kwargs)


def _skip_writes(patches: Patches, module: Any) -> None:
    for name, method in list(vars(module.HfApi).items()):
        if inspect.isfunction(method) and name in _WRITES:
            patches.wrap(module.HfApi, name, functools.partial(_skip, name))
            if inspect.ismethod(bound := vars(module).get(name)):  # as `upload_file` is exported
                patches.set_in_all_modules(name, bound, getattr(bound.__self__, name))


def _skip(name: str, original: Callable[..., Any], api: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns what callers go on to read: the repository's name, or a commit."""
    note(f"the Hub's {name}() is skipped")
    if name == "create_repo":
        repository = str(args[0] if args else kwargs["repo_id"])
        repository = repository if "/" in repository else f"user/{repository}"
        return sys.modules[api.__module__].RepoUrl(f"{api.endpoint}/{repository}", api.endpoint)
    result = _commit("user/skipped")
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _commit(repository: str) -> Any:
    from huggingface_hub import CommitInfo, constants

    oid = "0" * 40
    url = f"{constants.ENDPOINT}/{repository}/commit/{oid}"
    return CommitInfo(commit_url=url, commit_message="", commit_description="", oid=oid)


def _guarded_session(original: Callable[[], Any]) -> Any:
    """The last line of defence, for code that goes around HfApi."""
    session = original()
    if getattr(session.send, "func", None) is not _send:
        session.send = functools.partial(_send, session.send)
    return session


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    route = str(request.url).partition("?")[0]
    is_reading = request.method in ("GET", "HEAD") and "xet-write-token" not in route
    if not is_reading and not (request.method == "POST" and _READING_POSTS.search(route)):
        raise PermissionError(
            f"trainer-plugins uploads nothing, and refused {request.method} {route}"
        )
    return send(request, **options)
