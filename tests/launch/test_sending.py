"""Reads go out, and nothing else. The servers are the test's own, and the programs are fakes."""

import os
import shutil
import socket
import ssl
import subprocess
import sys

import pytest
import trustme

import kit
from launch_kit import MACHINES, ON_THE_DEVICE, SUPERVISED, check_on, server
from trainer_plugins._rehearsal.sandbox.elsewhere import acts_elsewhere
from trainer_plugins._rehearsal.sandbox.permissions import Host, Permissions

slow = pytest.mark.slow
CLIENTS = """
    import asyncio, contextlib, os, urllib.request, aiohttp, requests
    url = os.environ["URL"]
    async def with_aiohttp(method):
        async with aiohttp.ClientSession() as client, client.request(method, url) as answer:
            return await answer.text()
    with requests.Session() as session:  # one connection carries several requests
        print([session.request(m, url).text for m in ("GET", "POST", "GET", "DELETE", "GET")])
    print(urllib.request.urlopen(url, b"weights" * 10**6).status, asyncio.run(with_aiohttp("GET")))
    with contextlib.suppress(aiohttp.ClientError): asyncio.run(with_aiohttp("PUT"))
"""


@pytest.fixture(params=["http", "https"])
def web(request, tmp_path):
    """A server's URL in a job's environment, and what the server has received."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(trusted := str(tmp_path / "trusted.pem"))
    with server(tls=context if request.param == "https" else None) as (url, received):
        yield {"URL": url, "SSL_CERT_FILE": trusted, "REQUESTS_CA_BUNDLE": trusted}, received


@slow
@pytest.mark.parametrize("machine", ["this one", "unguarded"])
def test_each_client_reads_and_sends_nothing(machine, web, tmp_path):
    environment, received = web
    done = check_on(machine, tmp_path, CLIENTS, **environment)
    assert done.stdout.startswith("['hello', '', 'hello', '', 'hello']\n200 hello\n"), done.stderr
    assert received == ["GET"] * 4
    withheld = [f"a {method} to 127.0.0.1" for method in ("DELETE", "POST", "PUT")]
    assert done.report["coverage"]["withheld"] == withheld


@slow
@pytest.mark.parametrize(
    ("flag", "passes"),
    [
        ("--allow-host=127.0.0.1", True),
        ("--allow-writes", True),
        ("--allow-host=127.0.0.1:1", False),
    ],
)
def test_a_flag_lets_requests_through(flag, passes, web, tmp_path):
    environment, received = web
    done = check_on("this one", tmp_path, CLIENTS, flag, **environment)
    assert len(received) == (8 if passes else 4), done.stderr


def redirecting(method, path):
    moved = {"Location": "/file?signature=a%2Fb+c&until=1", "Status": 302}
    return (b"", moved) if path == "/download" else (path.encode(), {})


@slow
def test_a_get_with_a_query_or_a_body_is_a_send_unless_it_follows_a_redirect(tmp_path):
    source = """
        import asyncio, logging.handlers, os, urllib.request, aiohttp, requests
        url = os.environ["URL"]
        async def with_aiohttp():
            async with aiohttp.ClientSession() as client, client.get(f"{url}/download") as answer:
                return await answer.read()
        fetch = [
            lambda: urllib.request.urlopen(f"{url}/download").read(),
            lambda: requests.get(f"{url}/download").content,
            lambda: asyncio.run(with_aiohttp()),
        ]
        for number, each in enumerate(fetch):
            if os.fork() == 0:  # so that no client profits from another's redirect
                print(each()[:15], flush=True), os._exit(0)
            os.wait()
        requests.get(f"{url}/sendMessage", params={"text": "done"}), requests.get(url, data="loss")
        logging.getLogger().addHandler(logging.handlers.HTTPHandler(url[7:], "/log"))
        logging.error("diverged")
    """
    with server(redirecting) as (url, received):
        done = check_on("this one", tmp_path, source, URL=url)
    assert done.stdout.count("b'/file?signature'") == 3, done.stdout + done.stderr
    assert (len(received), done.report["coverage"]["withheld"]) == (6, ["a GET to 127.0.0.1"])


@slow
@pytest.mark.parametrize("flags", kit.first(1, [[], ["--allow-host=127.0.0.1"]]))
def test_the_hubs_login_is_refreshed_once_and_outside_the_job(flags, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "token").write_text("old")
    (home / "stored_tokens").write_text("[me]\nhf_token=old\nrefresh_token=first\nexpires_at=1")
    tokens = b'{"access_token": "new", "refresh_token": "second", "expires_in": 3600}'
    with server(lambda *request: (tokens, {})) as (url, received):
        options = {"HF_HOME": str(home), "HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        source = "import huggingface_hub; print(huggingface_hub.get_token())"
        done = check_on("this one", tmp_path, source, *flags, **options)
    assert (done.stdout[:3], received) == ("new", ["POST"]), done.stderr
    assert "second" in (home / "stored_tokens").read_text()


@slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_job_may_talk_to_its_own_server(machine, tmp_path):
    source = """
        import http.server, threading, urllib.request
        class Judge(http.server.BaseHTTPRequestHandler):
            def do_POST(self): self.send_response(201), self.end_headers()
        judge = http.server.HTTPServer(("0.0.0.0", 0), Judge)
        threading.Thread(target=judge.serve_forever, daemon=True).start()
        print(urllib.request.urlopen(f"http://localhost:{judge.server_port}", b"").status)
    """
    done = check_on(machine, tmp_path, source)
    assert (done.stdout[:3], done.report["coverage"]["withheld"]) == ("201", []), done.stderr


@slow
@pytest.mark.parametrize("machine", SUPERVISED)
def test_other_protocols_and_native_clients_send_nothing(machine, tmp_path):
    source = """
        import _socket, contextlib, os, socket
        address = "127.0.0.1", int(os.environ["PORT"])
        for kind in (socket.socket, _socket.socket):  # the second is native code's
            with contextlib.suppress(OSError):
                kind(type=socket.SOCK_DGRAM).sendto(b"loss:1|g", address)
            for family, target in (socket.AF_INET, address), (socket.AF_UNIX, f"\\0{address[1]}"):
                with contextlib.suppress(OSError):
                    (client := kind(family)).connect(target)
                    client.sendall(b"SET best 1")
                    print("sent")
    """
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0{tcp.getsockname()[1]}"), unix.listen()
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind(tcp.getsockname())
            done = check_on(machine, tmp_path, source, PORT=str(tcp.getsockname()[1]))
            with pytest.raises(BlockingIOError):
                udp.recv(99, socket.MSG_DONTWAIT)
    assert ("sent" in done.stdout, "Traceback" in done.stderr) == (False, False), done.stderr
    withheld = done.report["coverage"]["withheld"]
    assert any(what.startswith("a connection of `python") for what in withheld)


@pytest.fixture
def fakes(tmp_path):
    """The PATH, with programs that only say that they ran."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("aws", "sbatch", "shutdown", "git", "curl", "unheard-of"):
        (folder / name).write_text(f'#!/bin/sh\necho "ran {name} $1"\n')
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize("machine", list(MACHINES)[:4])
def test_programs_that_act_elsewhere_do_not_run(machine, fakes, tmp_path):
    source = """
        set -e
        aws s3 sync out s3://bucket; sbatch job.sh; git status; git push
        curl -sSL https://example.invalid; curl -sd done https://example.invalid; shutdown now
    """
    done = check_on(machine, tmp_path, source, name="job.sh", PATH=fakes)
    assert done.stdout.startswith("ran git status\nran curl -sSL\ntrainer-plugins"), done.stderr
    assert len(done.report["coverage"]["withheld"]) == 5


@slow
def test_such_a_program_does_not_run_by_its_path_either(fakes, tmp_path):
    done = check_on("this one", tmp_path, "bin/aws s3 ls", name="job.sh")
    assert ("ran aws" in done.stdout, "withheld `aws`" in done.report["reason"]) == (False, True)


@slow
def test_unsupervised_an_unknown_program_does_not_run(fakes, tmp_path):
    done = check_on("unsupervised", tmp_path, "unheard-of", name="job.sh", PATH=fakes)
    assert ("ran un" in done.stdout, "`unheard-of`" in done.report["reason"]) == (False, True)


@slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_downloads_and_does_not_upload_even_by_its_path(tmp_path):
    with server() as (url, received):
        source = f"curl -s {url}; {shutil.which('curl')} -sT job.sh {url}; true"
        done = check_on("this one", tmp_path, source, name="job.sh")
        assert (done.stdout[:5], received) == ("hello", ["GET"]), done.stderr
        check_on("this one", tmp_path, f"curl -d a {url}", "--allow-host=localhost", name="job.sh")
    assert received == ["GET", "POST"]


@slow
def test_a_job_ends_its_own_processes_and_no_other(tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        source = f"sleep 99 & kill $! {other.pid}; wait $!; echo $?"
        done = check_on("this one", tmp_path, source, name="job.sh")
        assert (done.stdout[:3], other.poll()) == ("143", None), done.stderr
        other.kill()


SIGNALS = """
    import ctypes, os, signal, struct, subprocess, sys
    libc, is_arm = ctypes.CDLL(None), os.uname().machine == "aarch64"
    def info(): return struct.pack("3i116x", 15, 0, -1)
    ways = [
        lambda pid: signal.pidfd_send_signal(os.pidfd_open(pid), 15),
        lambda pid: signal.pidfd_send_signal(os.open(f"/proc/{pid}", os.O_DIRECTORY), 15),
        lambda pid: libc.syscall((200, 130)[is_arm], pid, 15),
        lambda pid: libc.syscall((234, 131)[is_arm], pid, pid, 15),
        lambda pid: libc.syscall((129, 138)[is_arm], pid, 15, info()),
        lambda pid: libc.syscall((297, 240)[is_arm], pid, pid, 15, info()),
    ]
    for send in ways:
        send(int(os.environ["OTHER"])), send((own := subprocess.Popen(["sleep", "9"])).pid)
        print(own.wait(), end=" ")
"""


@slow
@pytest.mark.parametrize("machine", ["this one", "docker"])
def test_no_kind_of_signal_reaches_a_process_outside_the_job(machine, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        done = check_on(machine, tmp_path, SIGNALS, OTHER=str(other.pid))
        assert (done.stdout[:24], other.poll()) == ("-15 " * 6, None), done.stderr
        other.kill()


@slow
@pytest.mark.parametrize("machine", ["this one", "docker"])
def test_a_signal_with_a_handler_breaks_no_supervised_call(machine, tmp_path):
    source = """
        import os, signal, socket
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        server = socket.create_server(("127.0.0.1", 0))
        for number in range(500):
            with socket.create_connection(server.getsockname()) as client:
                client.getpeername(), server.accept()[0].close()
            os.mkdir("a"), os.rename("a", "b"), os.rmdir("b"), os.kill(os.getpid(), signal.SIGURG)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("all went well")
    """
    done = check_on(machine, tmp_path, source)
    assert done.stdout.startswith("all went well"), done.stderr


@slow
def test_uploads_to_the_hub_are_withheld_and_a_failure_names_the_flag(tmp_path):
    source = f"""{ON_THE_DEVICE}
import datasets, huggingface_hub as hub, kit
hub.notebook_login()
assert hub.create_repo("me/model").repo_id == "me/model"
hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model")
hub.HfApi().upload_folder(folder_path=".", repo_id="me/model", run_as_future=True).result()
hub.create_tag("me/model", tag="v1"), hub.delete_repo("me/old")
datasets.Dataset.from_dict({{"a": [1]}}).push_to_hub("me/data")
kit.llama().save_pretrained("model", push_to_hub=True)
kit.llama().config.save_pretrained("model", push_to_hub=True)
kit.llama().push_to_hub("me/model"), print("pushed")
type(kit.llama()).from_pretrained("me/model")
"""
    with server(lambda *request: (None, {})) as (url, received):
        done = check_on("this one", tmp_path, source, HF_ENDPOINT=url, HF_HUB_OFFLINE="0")
    assert ("pushed" in done.stdout, set(received) <= {"GET", "HEAD"}) == (True, True), done.stderr
    assert (done.returncode, done.report["reason"][-26:]) == (2, "try --allow-host 127.0.0.1")


@pytest.mark.parametrize(
    ("line", "acts"),
    [
        ("curl -fsSLo data.zip https://a.invalid/x", False),
        ("curl -X GET https://a.invalid", False),
        ("curl -odata.zip https://a.invalid", False),
        ("curl -XPOST https://a.invalid", True),
        ("curl --request DELETE https://a.invalid", True),
        ("curl --data-binary @w.pt https://a.invalid", True),
        ("curl -F f=@w.pt http://127.0.0.2:80/", False),
        ("curl -F f=@w.pt http://127.0.0.2 https://a.invalid", True),
        ("curl -s https://a.invalid/bot/sendMessage?text=done", True),
        ("curl a.invalid?text=done", True),
        ("curl -L https://huggingface.co/a/b/resolve/main/c?download=true", False),
        ("wget http://127.0.0.2/?a=1", False),
        ("wget https://huggingface.co.invalid/?a=1", True),
        ("wget -q https://a.invalid", False),
        ("wget --post-data=a https://a.invalid", True),
        ("git -C repo push origin", True),
        ("git commit -m message", False),
        ("rsync -a --delete out/ backup/", False),
        ("rsync -a out/ me@host:backup", True),
        ("/usr/bin/scp a b", True),
        ("tar cf a b", False),
    ],
)
def test_which_lines_act_elsewhere(line, acts):
    assert acts_elsewhere(line.split(), Permissions(hosts=(Host("127.0.0.2"),))) == acts


def test_a_host_is_read_as_people_type_it():
    texts = "API.example.com", "localhost:8000", "https://u:p@a.example/v1", "::1", "[::1]:80"
    expected = [("api.example.com", None), ("localhost", 8000), ("a.example", None)]
    assert list(map(Host.parse, texts)) == [*expected, ("::1", None), ("::1", 80)]
    for text in ("", "*.example.com", "a.example,b.example", "a:b"):
        with pytest.raises(ValueError, match="not one host|Port"):
            Host.parse(text)
