"""Gives the extra callbacks to a framework that is run from its command line, in its own way."""

import importlib.util
import sys

from extra_callbacks import extra_callbacks

if importlib.util.find_spec("swift"):
    from swift.callbacks import callbacks_map

    for name, callback in zip(("losses", "first", "second"), extra_callbacks(), strict=True):
        callbacks_map[name] = lambda args, trainer, callback=callback: callback
elif importlib.util.find_spec("axolotl"):
    import torch
    from axolotl.integrations.base import BasePlugin

    torch.manual_seed(0)  # axolotl 0.19 draws the adapter's first weights before it seeds.

    sys.modules.pop("triton")  # Hollow CUDA hides it, and axolotl imports it in any case.

    class ExtraCallbacks(BasePlugin):
        def add_callbacks_post_trainer(self, cfg, trainer):
            return extra_callbacks()
else:
    import yaml
    from llamafactory.train.tuner import run_exp

    with open(sys.argv[1]) as file:
        run_exp(yaml.safe_load(file), extra_callbacks())
