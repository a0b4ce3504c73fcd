"""Check a model's config and tokenizer, and plan how it will run on this machine, before any weights are fetched."""

import copy
import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub.errors import GatedRepoError
from torch import Tensor, nn

import fsdp
from plumbing.data import Question
from plumbing.data.chat import Chat, Messages
from plumbing.errors import InputError
from plumbing.flags import Config
from plumbing.models import hardware, model_files
from plumbing.models.budget import Budget
from plumbing.models.dimensions import Dimensions
from plumbing.packed.features import find_unsupported_feature
from plumbing.timing import PhaseTimer


@dataclass
class Plan:
    """What the policy, the teacher and their replica share."""

    lm_config: Any
    chat: Chat
    device: torch.device
    dtype: torch.dtype  # the compute dtype
    budget: Budget
    fallbacks: list[Budget] = field(default_factory=list)  # those of the safer paths, if the parity check fails
    timer: PhaseTimer = field(default_factory=PhaseTimer)
    # For the export, on rank 0: the dtypes in the start model's files, and the tensors there that its class ignores.
    file_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    unloaded_tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def flash(self) -> bool:
        return self.budget.flash

    @property
    def engine(self) -> str:
        return "stock" if self.budget.stock else "packed"

    def describe_engine(self) -> str:
        return f"the {self.engine} engine" + " with flash attention" * self.flash


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars, and restore its settings afterwards."""
    logging: Any = transformers.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def get_model_class(lm_config: Any) -> Any:
    """A vision tower is loaded too, so that the export is a complete checkpoint. It never runs, and never changes."""
    if type(lm_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and lm_config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if type(lm_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


@silence_transformers()
def inspect_model(name: str, preamble: Messages, thinking: str = "") -> tuple[Any, Chat]:
    """Return a model's config and chat format, or raise an InputError if it is not supported."""
    try:
        if model_files.find_file(name, "adapter_config.json"):
            raise InputError(
                f"{name} holds a PEFT adapter, which would not be applied; give the model/ directory of its run, or "
                "save a merged model with AutoPeftModelForCausalLM.from_pretrained(...).merge_and_unload()"
            )
        lm_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if lm_config.is_encoder_decoder or not get_model_class(lm_config):
            raise InputError(f"{name} is a {lm_config.model_type} model; use a causal language model")
        chat = Chat(name, lm_config, preamble, thinking)
    except (OSError, ValueError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise InputError(f"{name} is gated; request access on its Hub page, and run `hf auth login`") from None
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"cannot open the model {name}; give a Hub id or a save_pretrained directory ({cause})"
        ) from None
    if any(getattr(part, "quantization_config", None) for part in (lm_config, lm_config.get_text_config())):
        raise InputError(f"{name} is quantized; use its full-precision release")
    return lm_config, chat


@silence_transformers()
def build_meta_model(lm_config: Any, dtype: torch.dtype) -> Any:
    """A model whose weights have shapes and no storage. Its buffers, such as RoPE's frequencies, are real."""

    def move_to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move_to_meta):
        # from_config writes the dtype and the attention implementation into the config, so it gets a copy.
        return get_model_class(lm_config).from_config(copy.deepcopy(lm_config), dtype=dtype).eval()


def create_budget(
    cfg: Config, dims: Dimensions, dtype: torch.dtype, stock: bool, has_flash: bool, **machine: Any
) -> Budget:
    """With the largest sizes that still speed up a step."""
    tokens, logit_rows = 8192 if has_flash else 2048, max(1, (2**28 if has_flash else 2**24) // dims.vocab_size)
    if stock:  # it computes a whole micro-batch's logits at once
        tokens = min(tokens, logit_rows * (2 if has_flash else 8))
    return Budget(
        dims, value_bytes=dtype.itemsize, stock=stock, flash=has_flash and not stock, new_tokens=cfg.max_new_tokens,
        lora_rank=cfg.lora_rank, reference=cfg.has_reference, micro_batch_tokens=cfg.micro_batch_tokens or tokens,
        logit_rows=logit_rows, **machine,
    )  # fmt: skip


def make_plan(
    cfg: Config, lm_config: Any, chat: Chat, device: torch.device, training: bool, questions: Iterable[Question] = ()
) -> Plan:
    """Choose the engine, the compute dtype and the budget, or raise an InputError if the model does not fit."""
    dtype = hardware.select_compute_dtype(cfg.dtype, device)
    meta_model = build_meta_model(lm_config, dtype)
    dims, reason = Dimensions(meta_model), find_unsupported_feature(meta_model)
    if reason and cfg.engine == "packed":
        raise InputError(f"the packed engine does not support {cfg.model}, which {reason}; use --engine stock")
    if cfg.lora_rank and not dims.lora_parameters_per_rank:
        raise InputError(f"a {lm_config.model_type} model has no linear layers to adapt; use --lora-rank 0")
    gc.collect()  # a notebook's earlier run may still hold its models
    lengths = [len(prompt) for q in questions for prompt in (q.prompt, q.rephrased_prompt or [])]
    machine: dict[str, Any] = {
        "memory": min(fsdp.all_gather(hardware.get_available_memory(device))),
        "gpu": device.type == "cuda",
        "world_size": fsdp.get_world_size() * dist.is_initialized(),
        "prompt_tokens": max(lengths, default=cfg.max_prompt_tokens),
    }
    # From the fastest path to the safest: packed with flash attention, packed with plain attention, and stock.
    has_flash, can_pack = hardware.has_flash(device, dtype), not reason and cfg.engine != "stock"
    paths = [(False, True)] * (can_pack and has_flash and cfg.attention == "auto")
    paths += [(False, False)] * can_pack + [(True, has_flash)]
    budget, *fallbacks = (create_budget(cfg, dims, dtype, *path, training=training, **machine) for path in paths)
    budget = budget.require_fit()
    if budget.flash:
        hardware.require_compiler()
        torch._dynamo.config.recompile_limit = 32  # each model, phase and first layer is a variant; 8 is too few
    if device.type == "cpu":
        hardware.retain_freed_memory()
    return Plan(lm_config, chat, device, dtype, budget, [] if cfg.engine == "packed" else fallbacks)
