"""Jobs for DeepSpeed on one rank, right and wrong. Each returns something that it has seen."""

import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler
from parts import (
    ADAM,
    AUTO_ADAM,
    FLOAT_ROWS,
    ROWS,
    Regressor,
    arguments,
    engine,
    llama,
    saved,
    step,
    train,
    trainer,
    with_lora,
    zero,
)
from transformers import AutoModelForCausalLM, Trainer

DECAY = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}


def weights_are_cast():
    (job := trainer(deepspeed=zero(), bf16=True)).train()
    return str(job.model.lm_head.weight.dtype)


def half_weights_train_in_fp16():
    return train(llama().half(), deepspeed=zero(), fp16=True)


def trainer_casts_float_inputs():
    return train(Regressor(noise=False), FLOAT_ROWS, deepspeed=zero(), bf16=True)


def there_is_no_autocast():
    return train(Regressor(noise=True), FLOAT_ROWS, deepspeed=zero(), bf16=True)


def torch_autocast_is_asked_for():
    autocast = {"enabled": True, "dtype": "bfloat16"}
    return step(engine(torch_autocast=autocast), torch.bfloat16)


def scheduler_from_the_config():
    scheduler = {"type": "WarmupDecayLR", "params": DECAY}
    (job := trainer(deepspeed=zero(optimizer=AUTO_ADAM, scheduler=scheduler))).train()
    return type(job.lr_scheduler.scheduler).__name__


def warm_up_disagrees():
    scheduler = {"type": "WarmupDecayLR", "params": DECAY | {"warmup_num_steps": 100}}
    return train(deepspeed=zero(optimizer=AUTO_ADAM, scheduler=scheduler))


def total_steps_disagree():
    scheduler = {"type": "WarmupDecayLR", "params": DECAY | {"total_num_steps": 100}}
    return train(deepspeed=zero(optimizer=AUTO_ADAM, scheduler=scheduler))


def rate_disagrees():
    return train(deepspeed=zero(optimizer=ADAM))


def accumulation_disagrees():
    return train(deepspeed=zero(gradient_accumulation_steps=4))


def misspelt_zero_key():
    return train(deepspeed=zero(2, {"overlap_com": True}))


def misspelt_offload_device():
    return step(engine(zero_optimization={"stage": 2, "offload_optimizer": {"device": "host"}}))


def misspelt_fp16_key():
    return step(engine(fp16={"enable": True}))


def stage_four():
    return step(engine(4))


def bucket_is_no_whole_number():
    return step(engine(zero_optimization={"stage": 3, "stage3_prefetch_bucket_size": 3686.4}))


def unknown_top_level_key():
    return step(engine(comment="mine"))


def both_halves():
    return step(engine(fp16={"enabled": True}, bf16={"enabled": True}), torch.float16)


def wrong_batch_arithmetic():
    return step(engine(train_batch_size=7, gradient_accumulation_steps=2))


def no_batch_size():
    return step(engine(train_micro_batch_size_per_gpu=None))


def accumulation_is_derived():
    ours, boundaries = engine(train_batch_size=6), []
    for _ in range(4):
        boundaries.append(ours.is_gradient_accumulation_boundary())
        step(ours)
    return [ours.gradient_accumulation_steps(), boundaries, ours.global_steps]


def auto_batch_given_to_initialize():
    return step(engine(train_micro_batch_size_per_gpu="auto"))


def auto_rate_given_to_initialize():
    return step(engine(optimizer=None, gradient_clipping="auto"))


def float_input_to_a_half_engine():
    return step(engine(bf16={"enabled": True}))


def misspelt_scheduler():
    return step(engine(scheduler={"type": "WarmUpLR", "params": {}}))


def scheduler_takes_no_total():
    return step(engine(scheduler={"type": "WarmupLR", "params": {"total_num_steps": 5}}))


def untested_optimizer():
    return step(engine(optimizer=torch.optim.RMSprop))


def untested_optimizer_is_allowed():
    return step(engine(optimizer=torch.optim.RMSprop, zero_allow_untested_optimizer=True))


def own_optimizer_is_offloaded():
    offload = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    return step(engine(optimizer=torch.optim.AdamW, zero_optimization=offload))


def no_sync_under_zero_2():
    with (ours := engine(2)).no_sync():
        return step(ours)


def only_the_model_is_saved_and_the_best_is_loaded():
    each_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1}
    return train(deepspeed=zero(), save_only_model=True, load_best_model_at_end=True, **each_step)


def zero_3_finds_its_batch_size():
    return train(deepspeed=zero(3), auto_find_batch_size=True)


def evaluation_first_under_zero_2():
    return sorted(trainer(deepspeed=zero()).evaluate())[:1]


def evaluation_first_under_zero_3():
    return "eval_loss" in trainer(deepspeed=zero(3)).evaluate()


def zero_3_with_a_device_map():
    folder, args = saved(), arguments(deepspeed=zero(3))
    return AutoModelForCausalLM.from_pretrained(folder, device_map="auto") and args.max_steps


def zero_3_loads_and_saves_an_adapter():
    folder, gather = saved(), {"stage3_gather_16bit_weights_on_model_save": True}
    args = arguments(deepspeed=zero(3, gather), bf16=True)
    model = with_lora(AutoModelForCausalLM.from_pretrained(folder))
    (job := Trainer(model, args, train_dataset=ROWS)).train()
    job.save_model()
    return os.path.exists("out/adapter_model.safetensors")


def arguments_hold_the_config():
    job = trainer(deepspeed=zero(3))
    return [
        job.args.hf_deepspeed_config.is_zero3(),
        job.accelerator.state.deepspeed_plugin.zero_stage,
    ]


def trainer_resumes():
    train(deepspeed=zero(), save_strategy="steps", save_steps=1)
    return trainer(deepspeed=zero()).train("out/checkpoint-1").global_step


def engine_saves_and_loads():
    step(first := engine())
    first.save_checkpoint("saved", client_state={"epoch": 3})
    second = engine()
    return [second.load_checkpoint("saved")[1]["epoch"], second.global_steps]


def dummy_optimizer_and_scheduler():
    config = zero(optimizer=AUTO_ADAM, scheduler={"type": "WarmupDecayLR", "params": DECAY})
    accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config)), llama()
    optimizer, loader = DummyOptim(model.parameters()), torch.utils.data.DataLoader(ROWS, 4)
    scheduler = DummyScheduler(optimizer, total_num_steps=2, warmup_num_steps=1)
    model, optimizer, loader, _ = accelerator.prepare(model, optimizer, loader, scheduler)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
    return model.global_steps


def optimizer_in_the_config_and_in_the_code():
    accelerator, model = (
        Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero(optimizer=ADAM))),
        llama(),
    )
    loader = torch.utils.data.DataLoader(ROWS, 4)
    return len(accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader))


def usual_imports():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
    from deepspeed.utils import logger

    return [get_accelerator().device_name(0), ZeroParamStatus.AVAILABLE.name, logger.name]
