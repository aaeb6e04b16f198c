"""Jobs for bitsandbytes, right and wrong. Each returns something that it has seen."""

import peft
import torch
from parts import GPT2, llama, quantised, train, with_lora
from transformers import AutoModelForCausalLM

LAYERS = "Linear4bit", "Linear8bitLt"


def qlora():
    model = with_lora(peft.prepare_model_for_kbit_training(quantised(bnb_4bit_quant_type="nf4")))
    return train(model, bf16=True)


def no_device_map_is_kept():
    model = quantised()
    return [hasattr(model, "hf_device_map"), str(model.device)]


def parameters_are_counted():
    return [quantised(bits=bits).num_parameters() for bits in (4, 8)]


def weights_are_packed():
    models = quantised(), quantised(bnb_4bit_quant_storage=torch.bfloat16), quantised(bits=8)
    weights = [model.model.layers[0].mlp.up_proj.weight for model in models]
    return [[str(w.dtype), list(w.shape), w.requires_grad] for w in weights]


def a_prefix_is_skipped():
    model = quantised(llm_int8_skip_modules=["model.layers.0.mlp"])
    return [name for name, part in model.named_modules() if type(part).__name__ in LAYERS]


def conv1d_is_quantised():
    return [name for name, part in quantised(GPT2).named_modules() if type(part).__name__ in LAYERS]


def a_layer_is_on_the_host():
    return quantised(device_map={"model": 0, "lm_head": "cpu"}).num_parameters()


def there_is_no_adapter():
    return train(quantised())


def it_is_cast():
    return str(quantised().half().dtype)


def every_weight_is_unfrozen():
    return str(quantised().requires_grad_().dtype)


def misspelt_type():
    return quantised(bnb_4bit_quant_type="nf-4").num_parameters()


def an_adapter_is_merged():
    models = (with_lora(quantised(bits=bits)).merge_and_unload() for bits in (4, 8))
    return [str(model.model.layers[0].self_attn.q_proj.weight.dtype) for model in models]


def it_is_dequantised():
    weight = quantised().dequantize().model.layers[0].mlp.up_proj.weight
    return [str(weight.dtype), list(weight.shape)]


def it_is_saved_and_loaded():
    shapes = []
    for bits in (4, 8):
        quantised(bits=bits).save_pretrained(f"saved-{bits}")
        model = AutoModelForCausalLM.from_pretrained(f"saved-{bits}")
        shapes.append(list(model.model.layers[0].mlp.up_proj.weight.shape))
    return shapes


def optimizer_by_its_module():
    from bitsandbytes.optim.adamw import AdamW8bit

    return type(AdamW8bit(llama().cuda().parameters())).__name__


def optimizer_by_its_name():
    return train(optim="adamw_bnb_8bit")
