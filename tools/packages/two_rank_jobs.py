"""Sharded jobs on two ranks, right and wrong. Each returns something that it has seen."""

import peft
import torch
from parts import IDS, ROWS, arguments, quantised, saved, train, trainer, with_lora, zero
from transformers import AutoModelForCausalLM, Trainer

FSDP_1 = {"fsdp": True, "fsdp_config": {"version": 1}}
GATHER = {"stage3_gather_16bit_weights_on_model_save": True}


def zero_3_saves_and_loads_the_best():
    folder, steps = saved(), {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1}
    args = arguments(deepspeed=zero(3, GATHER), load_best_model_at_end=True, save_steps=1, **steps)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS).train().global_step


def batch_size_is_for_one_rank():
    return train(deepspeed=zero(train_batch_size=2))


def zero_2_saves_its_state_on_one_rank():
    (job := trainer(deepspeed=zero())).train()
    if job.is_world_process_zero():
        job.accelerator.save_state("state")
    return job.accelerator.gather(torch.ones(1, device="cuda")).tolist()


def zero_2_saves_its_weights_on_one_rank():
    (job := trainer(deepspeed=zero())).train()
    if job.is_world_process_zero():
        torch.save(job.model.state_dict(), "weights")
    return job.accelerator.gather(torch.ones(1, device="cuda")).tolist()


def zero_3_runs_on_one_rank():
    (job := trainer(deepspeed=zero(3, {"stage3_param_persistence_threshold": 0}))).train()
    if job.is_world_process_zero():
        job.model(IDS.cuda())
    return job.accelerator.gather(torch.ones(1, device="cuda")).tolist()


def fsdp_1_saves_its_weights_on_one_rank():
    (job := trainer(**FSDP_1)).train()
    if job.is_world_process_zero():
        torch.save(job.model.state_dict(), "weights")
    return job.accelerator.gather(torch.ones(1, device="cuda")).tolist()


def fsdp_1_in_fp16_resumes():
    config = {"version": 1, "sync_module_states": True}
    settings = {"fsdp": True, "fsdp_config": config, "fp16": True}
    train(save_strategy="steps", save_steps=1, **settings)
    return trainer(**settings).train("out/checkpoint-1").global_step


def fsdp_1_offloads():
    return train(fsdp=True, fsdp_config={"version": 1, "cpu_offload": True}, bf16=True)


def fsdp_1_with_qlora_in_bytes():
    return train(with_lora(quantised(device_map={"": arguments().device})), bf16=True, **FSDP_1)


def fsdp_1_with_qlora_in_bfloat16():
    model = quantised(device_map={"": arguments().device}, bnb_4bit_quant_storage=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2), autocast_adapter_dtype=False)
    return train(model, bf16=True, **FSDP_1)


def qlora_with_no_device_map():
    return train(with_lora(quantised()))
