"""What a Trainer's subclass, callbacks and model may do around a save, and what a resume needs."""

import fnmatch
import inspect
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback, trainer_utils, utils
from transformers import trainer as stock
from transformers.utils import peft_utils

from ..._errors import UsageError, full_name
from .fsdp import Slot
from .overlap import late_optimizers, may_change_its_weights
from .parts import Part
from .saver import Exposure
from .tensor_parallel import refuse_unserved_sharding
from .user_code import is_user_function, overriders

PREFIX = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-"
STATE_NAME = stock.TRAINER_STATE_NAME

# The methods that get the scratch folder: before the framework has written to it, and after.
_FIRST_WRITERS = ("save_model", "_save")
_LATER_WRITERS = ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
# The methods that run between a save and the next step, and may change any tensor or the weights.
_MAY_CHANGE_STATE = ("_inner_training_loop", "_run_epoch", "training_step")
_MAY_CHANGE_WEIGHTS = (
    *("get_batch_samples", "_prepare_inputs", "compute_loss", "log"),
    *("_evaluate", "evaluate", "evaluation_loop", "prediction_step"),
)


def _subclasses_with(trainer: Any, method: str) -> list[type]:
    classes = type(trainer).__mro__
    return [
        cls
        for cls in classes[: classes.index(Trainer)]
        if method in vars(cls) and is_user_function(vars(cls)[method])
    ]


def refuse_unserved(trainer: Any) -> None:
    arguments = trainer.args
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    refuse_unserved_sharding(trainer.model)
    unserved = {
        "FSDP on XLA is not served": trainer.is_fsdp_xla_enabled,
        "SageMaker's model parallelism is not served": transformers.utils.is_sagemaker_mp_enabled(),
        "save_on_each_node is not served: all ranks must share one folder": (
            arguments.save_on_each_node and arguments.world_size > 1
        ),
        "enable_jit_checkpoint is not served on several ranks; give install() preemption=True": (
            getattr(arguments, "enable_jit_checkpoint", False) and arguments.world_size > 1
        ),
        "ZeRO-3 is served only with stage3_gather_16bit_weights_on_model_save": (
            plugin and plugin.zero_stage == 3 and not plugin.zero3_save_16bit_model
        ),
    }
    for message, applies in unserved.items():
        if applies:
            raise UsageError(message)
    for cls in _subclasses_with(trainer, "_save_checkpoint"):
        code = getattr(inspect.unwrap(vars(cls)["_save_checkpoint"]), "__code__", None)
        if code is None or not {"super", "_save_checkpoint"} <= set(code.co_names):
            raise UsageError(
                f"{full_name(cls)} is not served: its _save_checkpoint must call that of super()"
            )


def refuse_dropped_weights(trainer: Any, drop: list[str]) -> None:
    (weights,) = parts(trainer)["_load_from_checkpoint"]
    for pattern in drop if trainer.args.load_best_model_at_end else ():
        if fnmatch.filter(weights.patterns, pattern):
            raise UsageError(f"drop has {pattern!r}, but load_best_model_at_end needs the weights")


def _acts_on_save(callback: Any) -> bool:
    if getattr(callback.on_save, "__func__", None) is TrainerCallback.on_save:
        return False
    # The trackers that come with transformers upload a checkpoint only if they are told to.
    if type(callback).__module__.startswith("transformers.integrations"):
        for setting in ("_log_model", "_log_artifacts"):
            if hasattr(callback, setting):
                value = getattr(callback, setting)
                return bool(getattr(value, "is_enabled", value))
    return True


def user_of_folder(trainer: Any) -> str | None:
    """The name of something that may use a checkpoint's folder as soon as the save returns."""
    if trainer.args.push_to_hub:
        return "push_to_hub"
    for callback in filter(_acts_on_save, trainer.callback_handler.callbacks):
        return f"{type(callback).__name__}.on_save"
    for cls in _subclasses_with(trainer, "_save_checkpoint"):
        if not cls.__module__.startswith("trl.trainer."):  # those only write a model card first
            return f"{cls.__name__}._save_checkpoint"
    return None


def exposure(trainer: Any) -> Exposure:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    first = [(trainer, method) for method in _FIRST_WRITERS] + [(model, "save_pretrained")]
    later = [(trainer, method) for method in _LATER_WRITERS] + [(processor, "save_pretrained")]
    follows = any(overriders(*each) for each in later)
    return Exposure(follows or any(overriders(*each) for each in first), follows)


def overlap(trainer: Any) -> list[Any] | None:
    """The `overlap` argument for a save. Callbacks do not count, as a fence comes before each."""

    def overrides(methods: tuple[str, ...]) -> bool:
        classes = (cls for method in methods for cls in overriders(trainer, method))
        return any(cls.__module__ != "trl.trainer.sft_trainer" for cls in classes)

    if overrides(_MAY_CHANGE_STATE):
        return None
    may_change = overrides(_MAY_CHANGE_WEIGHTS) or may_change_its_weights(trainer.model)
    return late_optimizers([trainer.optimizer], with_parameters=not may_change)


def parts(trainer: Any, *, only_model: bool | None = None) -> dict[str, list[Part]]:
    """What a resume needs, by the method of Trainer that loads it. The file names are those that
    the method looks for. `only_model` stands in for the Trainer's own save_only_model."""
    adapters = (peft_utils.ADAPTER_SAFE_WEIGHTS_NAME, peft_utils.ADAPTER_WEIGHTS_NAME)
    engine = ("global_step*",) if trainer.is_deepspeed_enabled else ()  # DeepSpeed's own folder
    weights = (
        *(utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME),
        *(utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME),
        *(*adapters, *(f"*/{name}" for name in adapters), *engine),
        *Slot.of_model(0).names,
    )
    advice = "Keep that file, or override _load_from_checkpoint to load the weights"
    needed = {
        "train": [Part("the trainer's state", (STATE_NAME,))],
        "_load_from_checkpoint": [Part("weights", weights, advice)],
    }
    if not (trainer.args.save_only_model if only_model is None else only_model):
        advice = "Keep that file, or set save_only_model=True"
        needed["_load_optimizer_and_scheduler"] = [
            Part(
                "the optimizer's state",
                (stock.OPTIMIZER_NAME, *Slot.of_optimizer(0).names, *engine),
                advice,
            ),
            Part("the scheduler's state", (stock.SCHEDULER_NAME, *engine), advice),
        ]
        needed["_load_rng_state"] = [Part("a random state", ("rng_state*.pth",), advice)]
    return needed


def required_parts(trainer: Any) -> list[Part]:
    """Those that every save must hold. A subclass that loads a part may store it in any way."""
    return [
        part
        for loader, loaded in parts(trainer).items()
        if loader == "train" or not overriders(trainer, loader)
        for part in loaded
    ]


def has_sharded_state(trainer: Any) -> bool:
    if not trainer.is_fsdp_enabled:
        return False
    return "SHARDED" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
