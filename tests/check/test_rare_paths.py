"""Jobs that take a path of `check` which few jobs take. Each gets its verdict and its words."""

import json
import textwrap

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
LOOP = """
import sys, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(1, 1).cuda()
optimizer, rows = torch.optim.SGD(model.parameters(), 0.1), torch.rand(400, 1)
def step(batch):
    model(batch.cuda()).sum().backward()
    optimizer.step(), optimizer.zero_grad()
"""
LONG_ROW = """
import kit, torch
rows = [{"input_ids": [2] * (30_000 if n == 70 else 50)} for n in range(100)]
def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(r["input_ids"]) for r in rows], True)
    return {"input_ids": ids, "labels": ids}
model = kit.llama(vocab_size=50_000)
kit.trainer(None, model=model, data=rows, collator=collate, max_steps=50, **{}).train()
"""
LONG_ON_ONE_RANK = """
import os, torch
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(rank := int(os.environ["RANK"]))
layers = torch.nn.Sequential(torch.nn.Embedding(2000, 64), torch.nn.Linear(64, 1))
model = torch.nn.parallel.DistributedDataParallel(layers.cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = [torch.full([5000 if (n, rank) == (1, 1) else 9], rank) for n in range(50)]
for batch in torch.utils.data.DataLoader(rows):
    model(batch.cuda()).mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""
# Each job's source, its flags, its exit status, and words that the output or the report has.
JOBS = {
    "a handler that exits": (
        LOOP + "try:\n    step(rows), 1 / 0\nexcept Exception:\n    sys.exit(1)",
        ("", 1, "ZeroDivisionError"),
    ),
    "an exit of its own": (LOOP + "step(rows)\nsys.exit(3)", ("", 2, "sys.exit(3)")),
    "an ignored crash": (
        LOOP + "step(rows)\n1 / 0  # trainer-plugins: ignore",
        ("", 2, "ignored by a comment"),
    ),
    "no step at all": (
        LOOP + "while True:\n    model(rows.cuda()).sum().backward()",
        ("--steps 1", 0, "no step was counted"),
    ),
    "workers that stay": (
        LOOP
        + "rows[301] = float('nan')\n"
        + "torch.multiprocessing.set_start_method('fork'); "
        + "loader = DataLoader(rows, 4, num_workers=1, persistent_workers=True)\n"
        + "next(iter(loader))\nfor batch in loader:\n    step(batch)",
        ("--steps 3", 1, "row 301"),
    ),
    "an index into a cut evaluation": (
        LOOP
        + "step(rows)\nresults = torch.cat([model(x.cuda()) for x in DataLoader(rows, 2)])\n"
        + "print(results[torch.tensor([399]).cuda()])",
        ("", 0, "no other fault"),
    ),
    "a first launch that fails": (LOOP + "step(rows), 1 / 0", ("--resume", 1, "not resumed")),
    "a resume through from_pretrained": (
        """
        import os, kit, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        trainer = kit.trainer(None, model=load("out") if os.path.isdir("out") else None)
        trainer.train()
        trainer.save_model("out")
        """,
        ("--resume", 0, ", resumed"),
    ),
    "a row that is too long": (LONG_ROW, ("--gpu t4", 1, "the cause is row 70")),
    "a row that is long on one rank alone": (
        LONG_ON_ONE_RANK,
        ("--shrink --ranks 2", 0, "have no values"),
    ),
    "the same on gloo": (
        LONG_ON_ONE_RANK.replace("nccl", "gloo"),
        ("--shrink --ranks 2", 0, "have no values"),
    ),
    "a late count of a second optimizer's steps": (
        LOOP
        + textwrap.dedent("""
            second, done = torch.optim.SGD(model.parameters(), 0.1), 0
            for epoch in range(50):
                for n, batch in enumerate(DataLoader(rows)):
                    step(batch)
                    if n % 2 == 0:
                        second.step()
                        done += 5
                        if done % 10_000 == 0:
                            model(batch)
        """),
        ("", 1, "got tensors on different devices"),
    ),
    "a far evaluation in a trainer's callback": (
        """
        import kit, transformers
        class Samples(transformers.TrainerCallback):
            evaluations = 0
            def on_evaluate(self, *args, model, **kwargs):
                self.evaluations += 1
                if self.evaluations == 40:
                    model.lm_head.weight.detach().numpy()
        trainer = kit.trainer(None, max_steps=9_000, eval_strategy="steps", eval_steps=100)
        trainer.add_callback(Samples), trainer.train()
        """,
        ("", 1, "numpy() needs a tensor on the host"),
    ),
    "a trainer that finds its batch size": (
        LONG_ROW.replace("**{}", "auto_find_batch_size=True").replace("30_000", "15_000"),
        ("--gpu t4", 0, "a batch size must go down to 1"),
    ),
    "generation with scores": (
        """
        import kit, torch
        model, prompt = kit.llama().cuda(), torch.ones(1, 3, dtype=torch.long).cuda()
        options = {"return_dict_in_generate": True, "output_scores": True}
        output = model.generate(prompt, max_new_tokens=20, **options)
        print("generated", output.sequences.shape[1], len(output.scores))
        """,
        ("--gpu t4", 0, "generated 23 20"),
    ),
    "trackers, an endless evaluation set and a short last batch": (
        """
        import accelerate, kit, torch, transformers
        accelerate.Accelerator(log_with="wandb")
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(kit.examples())
        options = {"dataloader_drop_last": True, "eval_do_concat_batches": False}
        trainer = kit.trainer(None, **options)
        trainer.add_callback(transformers.integrations.TensorBoardCallback)
        trainer.train(), trainer.evaluate(), trainer.evaluate(Stream())
        """,
        ("--gpu t4", 0, "the evaluation set has no length"),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_verdict(check, tmp_path, name):
    source, (flags, status, words) = JOBS[name]
    done, _ = check(textwrap.dedent(source), "-v", *flags.split())
    reports = [json.dumps(json.loads(path.read_text())) for path in tmp_path.glob("*.json")]
    said = "\n".join([done.stdout, done.stderr, *reports])
    assert (done.returncode, words in said) == (status, True), said[-2500:]
