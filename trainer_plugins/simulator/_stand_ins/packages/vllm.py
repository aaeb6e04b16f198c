"""Stands in for vLLM: it holds its share of the GPU, and answers with words from the prompt."""

import collections
import functools
import itertools
import math
import random
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.ranks import rank

from ..._faults import refusal
from ..._memory.meter import Allocation, Use
from ..._state import add_uncertainty, machine
from . import announce

_MAX_TOKENS = 8
# The options of SamplingParams in any version. Those with a range come first.
_RANGES = {
    **{"n": (1, math.inf), "max_tokens": (1, math.inf), "temperature": (0, math.inf)},
    **{"top_p": (math.ulp(0), 1), "top_k": (-1, math.inf), "min_p": (0, 1)},
    **{"presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)},
    "repetition_penalty": (math.ulp(0), math.inf),
}
_OTHERS = """
    allowed_token_ids bad_words best_of detokenize extra_args flat_logprobs guided_decoding
    ignore_eos include_stop_str_in_output logit_bias logits_processors logprob_token_ids logprobs
    min_tokens output_kind prompt_logprob_start prompt_logprob_token_ids prompt_logprobs
    repetition_detection routed_experts_prompt_start seed skip_clone skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream_interval
    structured_outputs thinking_token_budget trace_decode_token_ids truncate_prompt_tokens
    watermarking
"""
StructuredOutputsParams = GuidedDecodingParams = InprocTrainerInitInfo = SimpleNamespace
ParamMeta = collections.namedtuple("ParamMeta", "name dtype shape")


def _refuse(problem: str, fix: str, error_type: type[Exception] = ValueError) -> Exception:
    return refusal(problem, "vllm", kind=Kind.SETUP, fix=fix, error_type=error_type)


class SamplingParams(SimpleNamespace):
    """Refuses the options that vLLM does not know, or whose values are out of its range."""

    def __init__(self, **options: Any) -> None:
        for name, value in options.items():
            if name not in _RANGES and name not in _OTHERS.split():
                fix = "with vLLM, generation_kwargs go to its SamplingParams and not to generate()"
                raise _refuse(f"vLLM has no sampling option {name}", fix, TypeError)
            low, high = _RANGES.get(name, (None, None))
            if low is not None and value is not None and not low <= value <= high:
                raise _refuse(f"vLLM refuses {name}={value}", f"give {name} a value in its range")
        super().__init__(**dict.fromkeys(_OTHERS.split()) | {"n": 1, "max_tokens": 16} | options)


class LLM:
    """Stands in for vLLM's engine, and for each object that TRL reaches in it. It runs no model."""

    def __init__(
        self,
        model: str,
        *,
        gpu_memory_utilization: float = 0.9,
        max_model_len: int | None = None,
        **options: object,
    ) -> None:
        announce("vllm", "answers with words drawn from each prompt")
        machine.patches.set(machine, "has_made_up_text", True)
        add_uncertainty("vLLM is counted as the share of the GPU that it is given")
        self._name, self._share, self._random = model, gpu_memory_utilization, random.Random(rank())
        self._held: Allocation | None = None
        self.max_model_len = max_model_len or sys.maxsize
        # TRL reaches the weights and the settings through these.
        self.llm_engine = self.model_executor = self.driver_worker = self.model_runner = self
        self.model = self.model_config = self
        self.wake_up()

    def wake_up(self, tags: list[str] | None = None) -> None:
        if machine.full_size and tags != ["weights"] and self._held is None:
            size = self._share * machine.card.memory
            self._held = machine.full_size.hold(machine.current, size, Use.OTHER)

    def sleep(self, level: int = 1) -> None:
        self._held = None

    def load_weights(self, weights: Iterable[object]) -> None:
        """The answers depend on no weight, but a trainer gathers each one only as it is read."""
        collections.deque(weights, maxlen=0)

    def reload_weights(self, weights_iterator: Iterable[object] = (), **options: object) -> None:
        self.load_weights(weights_iterator)

    def reset_prefix_cache(self, *args: object, **kwargs: object) -> None:
        """The answers depend on no cache."""

    reset_encoder_cache = collective_rpc = reset_prefix_cache

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._name)

    def get_tokenizer(self) -> object:
        return self._tokenizer

    def generate(
        self, prompts: Any, sampling_params: SamplingParams | None = None, **options: object
    ) -> list[SimpleNamespace]:
        listed = [prompts] if isinstance(prompts, str | dict) else prompts
        return [self._answer(prompt, sampling_params or SamplingParams()) for prompt in listed]

    def _answer(self, prompt: Any, params: SamplingParams) -> SimpleNamespace:
        prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
        ids, barred = prompt.get("prompt_token_ids"), set(params.logit_bias or ())
        if ids is None:
            ids = self._tokenizer.encode(prompt["prompt"])
            barred |= self._tokenizer.added_tokens_decoder.keys()
        if (room := self.max_model_len - len(ids)) < 1:
            problem = f"a prompt of {len(ids)} tokens fills vLLM's limit of {self.max_model_len}"
            raise _refuse(problem, "raise vllm_max_model_length, or shorten the prompts")
        barred |= {a for a, b in itertools.pairwise(ids) if a == b}  # a picture's placeholder
        words, most = sorted(set(ids) - barred) or [0], min(params.max_tokens or 16, room)
        outputs = []
        for _ in range(params.n):
            length = most if machine.full_size else self._random.randint(1, min(most, _MAX_TOKENS))
            outputs.append(_Completion(self, self._random.choices(words, k=length), params))
        return SimpleNamespace(prompt=prompt.get("prompt"), prompt_token_ids=ids, outputs=outputs)


class _Completion:
    """One generated answer, with the attributes that TRL reads."""

    finish_reason = "length"

    def __init__(self, engine: LLM, ids: list[int], params: SamplingParams) -> None:
        self._engine, self.token_ids = engine, ids
        likelihood = SimpleNamespace(logprob=0.0, rank=1)  # each was the only candidate
        self.logprobs = None if params.logprobs is None else [{i: likelihood} for i in ids]
        self.sampling_mask = SimpleNamespace(token_ids=[[i] for i in ids])

    @property
    def text(self) -> str:
        return self._engine._tokenizer.decode(self.token_ids)


class WeightSource:
    """The base of a trainer's own class, whose `iter_full()` yields its weights."""


class LLMWeightSyncClient(NamedTuple):
    llm: LLM


class InprocTrainerWeightTransferEngine(NamedTuple):
    """How a trainer in the engine's process sends its weights, from vLLM 0.36 on."""

    client: LLMWeightSyncClient
    source: Any

    @classmethod
    def trainer_init(cls, init_info: object, *, client: LLMWeightSyncClient, source: Any) -> object:
        return cls(client, source)

    def send_weights(self) -> None:
        self.client.llm.load_weights(self.source.iter_full())
