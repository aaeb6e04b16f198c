"""After a check the files are as they were, under each guard."""

import hashlib
import io
import os
import shutil
import subprocess
import time
import zipfile
from types import SimpleNamespace

import pytest

import kit
from launch_kit import MACHINES, ON_THE_DEVICE, VIEWS, check_on, server, tree
from trainer_plugins._rehearsal.folder import RunFolder
from trainer_plugins._rehearsal.sandbox.effects import Effects
from trainer_plugins._rehearsal.sandbox.kernel import view

slow = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    for name in ("train.log", "out/model.bin", "backup.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("precious")
    return tmp_path


@pytest.mark.parametrize("machine", MACHINES)
def test_python_sees_its_writes_and_leaves_none(machine, project):
    before = tree(project)
    source = f"""
        import multiprocessing, os, pathlib, shutil, subprocess, sys
        os.rename("out", "old"), os.mkdir("out"), os.chmod("train.log", 0o600)
        print(" and more", file=open("train.log", "a"), end="", flush=True)
        subprocess.run([sys.executable, "-c", "open('DONE', 'w').close()"], check=True)
        pathlib.Path("/dev/shm/{project.name}").write_text("rows")
        with multiprocessing.get_context("fork").Manager() as manager: manager.list()
        print(sorted(os.listdir()), os.listdir("old"), open("train.log").read())
    """
    done = check_on(machine, project, source)
    names = ["DONE", "backup.tar", "job.py", "old", "out", "train.log"]
    assert done.stdout.startswith(f"{names} ['model.bin'] precious and more"), done.stderr
    assert (tree(project), os.path.exists(f"/dev/shm/{project.name}")) == (before, False)
    assert done.report["notes"][0].startswith("discarded the writes to DONE, ")


@slow
@pytest.mark.parametrize("machine", VIEWS)
def test_in_a_view_any_program_sees_its_writes_and_leaves_none(machine, project):
    before = tree(project)
    source = """
        set -e
        mv train.log train.log.1; echo new > train.log
        rm -rf out; mkdir out; echo weights > out/a; ln -s a out/b; tar cf backup.tar out
        sed -i s/precious/kept/ train.log.1
        echo $(cat train.log train.log.1 out/b; tar tf backup.tar | sort; yes | head -1)
    """
    done = check_on(machine, project, source, name="job.sh")
    assert done.stdout.startswith("new keptweights out/ out/a out/b y\n"), done.stderr
    assert (tree(project), "Broken pipe" in done.stderr) == (before, False)


@slow
@pytest.mark.parametrize("machine", ["docker", "unsupervised"])
def test_behind_a_fence_the_shells_own_programs_are_diverted(machine, project):
    before = tree(project)
    source = """
        set -e
        rm -rf out; mkdir -p out/logs; touch out/DONE; mv train.log out/; cp -r out copy
        echo text | tee copy/logs/a > /dev/null
        python -c "import glob; print(*sorted(glob.glob('copy/**', recursive=True)))"
    """
    done = check_on(machine, project, source, name="job.sh")
    assert done.stdout.startswith("copy/ copy/DONE copy/logs copy/logs/a copy/train.log\n")
    assert (tree(project), done.report["cause"]) == (before, "environment"), done.stderr


@slow
@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("echo new > train.log", "train.log"),
        ("tar cf backup.tar out", "backup.tar"),
        ("chmod 600 train.log", "train.log"),
        ("/bin/rm -r out", "out/model.bin"),
        ("ln -s out latest", "latest"),
        ("""python -c "import io; io.FileIO('train.log', 'w')" """, "train.log"),
    ],
)
def test_behind_a_fence_any_other_change_is_denied_and_named(line, path, project):
    before = tree(project)
    done = check_on("docker", project, f"{line}\ntrue", name="job.sh")
    assert (done.returncode, done.report["cause"], tree(project)) == (2, "departure", before)
    assert done.report["reason"].startswith(f"a change to {path}")


@slow
@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("job.sh", "echo new > train.log", "bash is not run"),
        ("job.py", "import os; os.system('rm train.log')", "withheld `sh`: try --allow-writes"),
        ("job.py", "import subprocess; subprocess.run(['/bin/rm', 'train.log'])", "`rm`"),
        ("job.py", "import io; io.FileIO('train.log', 'w')", "a change to train.log was denied"),
    ],
)
def test_with_no_guard_only_python_runs(name, source, words, project):
    before = tree(project)
    done = check_on("unguarded", project, source, name=name)
    assert (done.returncode, tree(project), words in done.report["reason"]) == (2, before, True)


@slow
def test_allow_writes_lifts_it(project):
    check_on("this one", project, "echo new > train.log", "--allow-writes", name="job.sh")
    assert (project / "train.log").read_text() == "new\n"


@slow
@pytest.mark.parametrize("machine", kit.cases(list(MACHINES)[1:], in_ci=["docker"]))
def test_a_trainer_with_workers_on_two_ranks_is_clean(machine, project):
    (project / "rows.jsonl").write_text('{"input_ids": [3, 4, 5]}\n' * 8)
    before = tree(project)
    source = """
        import datasets, kit
        rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train")
        rows = rows.map(lambda row: row).with_format("torch")
        settings = dict(output_dir="out", save_strategy="epoch", dataloader_num_workers=1)
        trainer = kit.trainer(None, data=rows, push_to_hub=True, **settings)
        trainer.train(resume_from_checkpoint=True)
    """
    done = check_on(machine, project, source, "--ranks=2", HF_HOME=str(project / "cache"))
    assert (done.returncode, tree(project)) == (0, before), done.stderr


COMMIT = "c" * 40


def etag_of(name):
    return hashlib.sha256(name.encode()).hexdigest()


def hub(method, path):
    name = path.partition("?")[0].rpartition("/")[2]
    if "/api/" in path:
        return None, {}
    return name.encode(), {"ETag": f'"{etag_of(name)}"', "X-Repo-Commit": COMMIT}


@slow
@pytest.mark.parametrize("machine", ["this one", "docker", "unguarded"])
def test_only_whole_and_unchanged_downloads_stay(machine, tmp_path):
    source = """
        import io, os, pathlib, huggingface_hub as hub
        fetch = lambda name, **options: hub.hf_hub_download("me/model", name, **options)
        print(io.FileIO(fetch("kept.bin")).read().decode())  # as native code reads
        open(fetch("changed.bin"), "w").write("random weights"), fetch("changed.bin")
        fetch("local.bin", local_dir="here")
        pathlib.Path(fetch("kept.bin")).with_name("added.bin").touch()
        fetch("added.bin", local_files_only=True)  # which finds the job's own file
        (ahead := pathlib.Path(fetch("kept.bin")).with_name("ahead.bin")).touch()
        os.utime(ahead, (2**32, 2**32)), fetch("ahead.bin", local_files_only=True)
        fetch("twin/changed.bin")  # which links to the changed file
        pathlib.Path(os.environ["HF_HOME"], "token").touch()
        assert not hub.file_download.is_xet_available()
    """
    with server(hub) as (url, _):
        options = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0", "HF_ENDPOINT": url}
        done = check_on(machine, tmp_path, source, HF_HUB_DISABLE_XET="", **options)
    assert (done.stdout[:9], "Traceback" in done.stderr) == ("kept.bin\n", False), done.stderr
    assert all(path.exists() for path in tmp_path.rglob("*"))  # No link dangles.
    files = {name: entry[0] for name, entry in tree(tmp_path).items() if entry[0] is not False}
    files = {name: content for name, content in files.items() if "twin" not in name}
    repository = "cache/hub/models--me--model"
    names = ["kept.bin"] if machine in VIEWS else ["kept.bin", "changed.bin"]  # as it came
    assert files == {
        **{f"{repository}/blobs/{etag_of(name)}": name.encode() for name in names},
        **{f"{repository}/snapshots/{COMMIT}/{name}": name.encode() for name in names},
        f"{repository}/refs/main": COMMIT.encode(),
    }


@slow
@pytest.mark.parametrize("machine", ["this one", "docker"])
def test_torch_hubs_downloads_stay(machine, tmp_path):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as repository:
        repository.writestr("top/", "")
        repository.writestr("top/hubconf.py", "def answer(): return 42")
    source = """
        import os, torch
        url, fetch = os.environ["URL"], torch.hub.download_url_to_file
        os.makedirs(folder := f"{torch.hub.get_dir()}/checkpoints")
        fetch(url, f"{folder}/a.pt"), fetch(url, "elsewhere.pt"), torch.save(1, f"{folder}/b.pt")
        torch.hub._git_archive_link = lambda *arguments: url
        print(torch.hub.load("me/code:main", "answer", trust_repo=True, skip_validation=True))
    """
    with server(lambda *request: (archive.getvalue(), {})) as (url, _):
        done = check_on(machine, tmp_path, source, URL=url, TORCH_HOME=str(tmp_path))
    files = sorted(name for name, entry in tree(tmp_path).items() if entry[0] is not False)
    assert files == ["hub/checkpoints/a.pt", "hub/me_code_main/hubconf.py"], done.stderr
    assert "42\n" in done.stdout


@slow
def test_a_second_check_starts_from_the_same_files(tmp_path):
    source = f"{ON_THE_DEVICE}import os\nassert not os.path.exists('DONE')\nopen('DONE', 'w')"
    assert [check_on("this one", tmp_path, source, "--gpu=t4").returncode for _ in "12"] == [0, 0]


def check_beside_a_mount(project, mount_point, source):
    (project / mount_point).mkdir(parents=True)
    (project / "job.sh").write_text(source)
    line = 'mount -t tmpfs none "$0" && trainer-plugins check -v job.sh; ls "$0"'
    unshare = [shutil.which("unshare") or "false", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    before = tree(project)
    command = [*unshare, "sh", "-c", line, mount_point]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert tree(project) == before
    return done


@slow
def test_a_folder_with_a_mount_below_it_is_covered_too(project):
    source = 'echo a >> train.log; touch "my data/b" c; cat train.log'
    done = check_beside_a_mount(project, "my data", source)
    assert (done.stdout[:10], done.stdout.endswith("b\n")) == ("preciousa\n", False), done.stderr
    assert "writes to c, my data, train.log\n" in done.stderr


def test_a_file_that_another_program_changes_is_not_called_the_jobs_write(tmp_path):
    (tmp_path / "run").mkdir()
    folder = RunFolder.create(tmp_path / "run")
    theirs, jobs = tmp_path / "theirs.log", tmp_path / "jobs.log"
    copies = folder.files / tmp_path.relative_to("/")
    copies.mkdir(parents=True)
    for path in (theirs, jobs):
        path.write_text("a")
        shutil.copy2(path, copies)
    time.sleep(0.05)  # File times are coarse.
    theirs.write_text("b"), (copies / jobs.name).write_text("b")
    assert Effects.of(folder).discarded == (str(jobs),)


def test_a_folder_that_is_mounted_on_demand_rules_the_view_out(monkeypatch):
    table = [("/boot", "autofs"), ("/data", "autofs"), ("/apps", "autofs"), ("/apps", "nfs")]
    mounts = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in table]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    assert view.waiting_automounts() == ["/data"]


@slow
def test_a_view_that_fails_half_way_leaves_the_next_guard_nothing(project):
    (project / "crowded").mkdir()
    for number in range(2000):
        (project / f"crowded/{number}").touch()
    for name in "abcdefgh":  # whichever the view meets first gets an empty placeholder
        (project / name).write_bytes(bytes(2**21))
    source = """python -c "import os; print(min(map(os.path.getsize, 'abcdefgh')))" """
    done = check_beside_a_mount(project, "crowded/mount", source)
    assert done.stdout.startswith(f"{2**21}\n"), done.stderr
