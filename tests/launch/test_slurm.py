"""A batch file runs here, with the ranks that its launcher would start."""

import pytest

import kit

pytestmark = pytest.mark.slow
RANK = """
import os
names = "WORLD_SIZE SLURM_PROCID SLURM_NTASKS SLURM_ARRAY_TASK_ID"
os.write(1, f"rank {[os.environ.get(name) for name in names.split()]}\\n".encode())
"""
HEADER = """#!/bin/bash
#SBATCH --mail-type END
#SBATCH\t-N 4  # whole nodes
#SBATCH --job-name="a name" --gres=gpu:a100:1 --exclusive --array=7-9
set -e
module load cuda
nodes=($(scontrol show hostnames $SLURM_JOB_NODELIST))
echo "${#nodes[@]} $SLURM_JOB_NAME $(srun --nodes=1 --ntasks=1 -w ${nodes[0]} echo once)"
sbatch job.sh || true
"""


def ranks(done):
    return sorted(line[5:] for line in done.stdout.splitlines() if line.startswith("rank"))


@pytest.mark.parametrize(
    ("start", "line", "expected"),
    kit.first(
        1,
        [
            (
                "sbatch",
                "srun torchrun --nnodes $SLURM_NNODES --nproc-per-node $SLURM_GPUS_ON_NODE rank.py",
                [["2", "0", "4", "7"]] * 2,
            ),
            ("bash", "srun -l python rank.py", [[None, "0", "2", "7"], [None, "1", "2", "7"]]),
            (
                "sbatch",
                "WORLD_SIZE=$SLURM_NTASKS srun --cpu-bind none -K python rank.py",
                [["2", "0", "2", "7"], ["2", "1", "2", "7"]],
            ),
        ],
    ),
)
def test_several_nodes_run_as_two_ranks(start, line, expected, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    (tmp_path / "job.sh").write_text(HEADER + line)
    done = kit.command("check", start, "job.sh", cwd=tmp_path)
    assert ranks(done) == list(map(str, expected)), done.stderr
    assert done.stdout.startswith("4 a name once\n")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("nodes", "status"), [(4, 0), (3, 2)])
def test_lightning_compares_its_nodes_with_the_real_count(nodes, status, tmp_path):
    fabric = f"lightning.Fabric(devices=1, num_nodes={nodes}, strategy='ddp')"
    source = f"import lightning, torch\n(f := {fabric}).launch()\ntorch.ones(1).cuda() * 2"
    (tmp_path / "train.py").write_text(source)
    (tmp_path / "job.sh").write_text(HEADER + "srun python train.py")
    done = kit.command("check", "sbatch", "job.sh", cwd=tmp_path)
    assert (done.returncode, "`--nodes=4`" in done.stderr) == (status, bool(status)), done.stderr


def test_a_batch_file_is_read_as_sbatch_reads_it(tmp_path):
    header = "#!/bin/bash -u\n#SBATCH --gres=gpu:a100,gpu:v100:2,lscratch:100 --export ALL,LR=3e-4"
    line = 'echo "$SLURM_NNODES $SLURM_GPUS_ON_NODE $LR ${-//[^u]}"'
    (tmp_path / "job.sh").write_text(f"{header}\n{line}\n#SBATCH --nodes=4\n")
    assert kit.command("check", "job.sh", cwd=tmp_path).stdout.startswith("1 3 3e-4 u\n")


def test_deepspeeds_include_sets_the_ranks(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    done = kit.command(
        "check", "deepspeed", "-q", "--include=localhost:0,2,3", "rank.py", cwd=tmp_path
    )
    assert ranks(done) == [str(["3", None, None, None])] * 3, done.stderr


@pytest.mark.parametrize(
    ("text", "words"), [(b"#SBATCH -N 2\r\n", "dos2unix"), (b"#SBATCH -J bob's\n", "quotation")]
)
def test_a_file_that_sbatch_would_refuse_is_refused(text, words, tmp_path):
    (tmp_path / "job.sh").write_bytes(text)
    done = kit.command("check", "job.sh", cwd=tmp_path)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False)
