import json
import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import exportkit
from exportkit.batch import Job, convert, executors
from exportkit.batch.jobs import read_jobs
from support import assert_same, python

MODELS = """
import ctypes, os, resource, signal, time
from pathlib import Path
import torch

def linear(width=3):
    return torch.nn.DataParallel(torch.nn.Linear(6, width))

def scaled():
    import helper
    return torch.nn.Sequential(linear(), torch.nn.LeakyReLU(helper.SLOPE * float(Path("gain.txt").read_text())))

def segfault():
    print("about to crash", flush=True)
    ctypes.string_at(0)

def killed():
    os.kill(os.getpid(), signal.SIGKILL)

def hang():
    time.sleep(600)

def full_disk():
    if Path("full").exists():  # writes fail as they do on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    return linear(500)

def waits():
    Path("started").write_text(str(os.getpid()))
    while Path("hold").exists():
        time.sleep(0.05)
    return linear()

def loses_its_ray_worker():
    import psutil
    if not Path("lost").exists():
        Path("lost").touch()
        psutil.Process().parent().parent().kill()
        time.sleep(60)
    return linear()
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    (folder / "models.py").write_text(MODELS)
    return folder


def job(folder, factory, **settings):
    return Job(**{"source": f"models.py:{factory}", "inputs": ["float32[2,6]"], "folder": str(folder)} | settings)


def job_file(folder, *factories):
    models = "".join(f'[[model]]\nsource = "models.py:{factory}"\n' for factory in factories)
    (file := folder / "jobs.toml").write_text(f'[defaults]\ninputs = ["float32[2,6]"]\n{models}')
    return file


def command(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "exportkit", "batch", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    )


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_each_fault_fails_its_own_job_alone(folder, tmp_path):
    (folder / "bad.pth").write_bytes(b"PK\x03\x04 cut")
    (folder / "full").touch()
    jobs = [job(folder, name) for name in ("segfault", "killed", "full_disk")] + [job(folder, "hang", timeout=1)]
    jobs += [
        job(folder, "linear", name="bad & b", weights="bad.pth"),
        job(folder, "linear", backends=["onnx", "pt2", "torchscript"]),
    ]
    results = convert(jobs, out := tmp_path / "out", worker_count=1)
    errors = {result.name: result.error for result in results}
    for name, cause in {
        "segfault": "SIGSEGV",
        "killed": "memory",
        "hang": "timeout",
        "bad & b": "damaged",
        "full_disk": "Cannot write",
    }.items():
        assert cause in errors[name] and not list((out / name).rglob("model.*"))
    assert "about to crash" in (out / "segfault/log.txt").read_text()
    for result in results[-3:]:
        assert exportkit.verify(out / result.path).status == result.checks == "passed"
    assert "(simulated): 1 check," in (out / "linear/log.txt").read_text()
    assert not json.loads((out / "summary.json").read_text())["ok"]
    assert len(ElementTree.parse(out / "junit.xml").findall(".//failure")) == 5
    assert "bad &amp; b" in (out / "index.html").read_text() and (out / "linear/onnx/report.html").exists()
    (folder / "full").unlink()
    assert [result.status for result in convert([jobs[2], jobs[-1]], out)] == ["exported", *["up to date"] * 3]


def test_rerun_redoes_exactly_what_changed(folder, tmp_path):
    layers = [torch.nn.Linear(6, 3) for _ in range(2)]
    (folder / "runs").mkdir()
    for number, layer in enumerate(layers):
        torch.save({"model": layer.state_dict()}, folder / "runs" / f"époque {number}.pth")
    (folder / "helper.py").write_text("SLOPE = 0.1")
    (folder / "gain.txt").write_text("1")
    jobs, out = [job(folder, "linear", weights="runs/*.pth"), job(folder, "scaled")], tmp_path / "out"
    planned = lambda jobs=jobs: [r.name for r in convert(jobs, out, dry_run=True) if r.status == "planned"]
    assert (
        planned()
        == ["linear-époque 0", "linear-époque 1", "scaled"]
        == planned([job(folder, "linear", weights="runs"), jobs[1]])
    )
    assert not out.exists()
    results, x = convert(jobs, out, worker_count=1), torch.randn(4, 6)
    assert_same([exportkit.load(out / result.path)(x) for result in results[:2]], [layer(x) for layer in layers])
    (folder / "models.py").touch()
    assert planned() == []
    for file, affected in [
        (folder / "runs/époque 1.pth", ["linear-époque 1"]),
        (folder / "helper.py", ["scaled"]),
        (folder / "gain.txt", ["scaled"]),
        (out / "scaled/onnx/model.onnx", ["scaled"]),
        (folder / "models.py", ["linear-époque 0", "linear-époque 1", "scaled"]),
    ]:
        content, times = file.read_bytes(), file.stat()
        file.write_bytes(content[:-1] + b"7")
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert planned() == affected
        file.write_bytes(content)
    assert planned([jobs[0], job(folder, "scaled", precision="fp16")]) == ["scaled"]
    assert planned([jobs[0], job(folder, "scaled", timeout=9, backends=["onnx", "pt2"])]) == ["scaled"]
    stamp = json.loads((out / "scaled/onnx/.done.json").read_text())
    assert torch.__file__ in stamp["files"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_is_finished_by_two_runs_at_once(stop, folder, tmp_path):
    arguments = job_file(folder, "linear", "waits"), "--out", tmp_path / "out", "--workers", 1
    (folder / "hold").touch()
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job ignores it
    first = command(*arguments)
    signal.signal(signal.SIGINT, inherited)
    until(lambda: (folder / "started").exists() and (folder / "started").read_text())
    first.send_signal(stop)
    assert first.wait(60) != 0
    until(lambda: not psutil.pid_exists(int((folder / "started").read_text())))
    (folder / "hold").unlink()
    runs = [command(*arguments) for _ in range(2)]
    assert sorted(run.communicate()[0].splitlines()[-1].partition(";")[0] for run in runs) == [
        "1 up to date, 1 exported",
        "2 up to date",
    ]
    assert all(exportkit.verify(path).status == "passed" for path in (tmp_path / "out").rglob("model.onnx"))
    code = "import sys; from exportkit.batch import convert; convert(*sys.argv[1:]); print('torch' in sys.modules)"
    assert python(code, arguments[0], tmp_path / "out").strip() == "False"


def test_every_setting_and_a_failing_exit_status(folder, tmp_path):
    (folder / "jobs.toml").write_bytes(
        """\ufeff[defaults]
        init = { width = 2 }
        verify = { atol = 0.1 }
        [[model]]
        name = "all"
        source = '.\\models.py:linear'
        methods = { forward = ["float32[2,4,6]"] }
        dynamic_shapes = { input = { 1 = "steps" } }
        precision = "fp16"
        options.onnx.external_data = true
        [[model]]
        source = "models.py:linear"
        examples = [["float32[2,5]"]]
        """.replace("\n", "\r\n").encode()
    )
    run = command(folder / "jobs.toml", "--out", tmp_path / "out")
    assert "1 exported, 1 failed" in run.communicate()[0] and run.returncode == 1
    assert (
        "input: float32[2, steps, 6]) -> output: float32[2, steps, 2]"
        in exportkit.load(tmp_path / "out/all/onnx/model.onnx").report.shapes[0]
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('wieghts = "a.pth"', "unknown key 'wieghts'.\n.*did you mean 'weights'"),
        ('backends = "onnx"', "Expected `array`.*backends"),
        ('backends = ["onxx"]', "did you mean 'onnx'"),
        ('name = "../up"', "plain folder name"),
        ('name = "summary.json"', "plain folder name"),
        ('name = "LINEAR"', "Two jobs are named"),
        ('name = "b"\nweights = "gone.pth"', "does not exist"),
        ('name = "b"\nweights = "*.ckpt"', "No file"),
        ('name = "b"\nweights = "runs\\new.pth"', "single quotes"),
        ('weights = "C:\\Users\\me.pth"', "single quotes"),
        ('name = "b"\ninputs = ["float32[2;6]"]', "not a whole number"),
        ('name = "b"\nprecision = "fp61"', "did you mean 'fp16'"),
        ('name = "b"\noptions.onnx.external = true', "did you mean 'external_data'"),
        ('name = "b"\nverify = { atoll = 1 }', "did you mean 'atol'"),
    ],
)
def test_whole_file_is_validated_before_any_work(lines, message, folder, tmp_path):
    file = job_file(folder, "linear", "linear")
    file.write_text(file.read_text() + lines)
    with pytest.raises(exportkit.InputError, match=message):
        convert(file, tmp_path / "out")
    assert not (tmp_path / "out/linear").exists()


def test_link_cannot_lead_out_of_the_folder(folder, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/linear").symlink_to(folder)
    with pytest.raises(exportkit.InputError, match="leads out"):
        convert([job(folder, "linear")], tmp_path / "out")


values = st.recursive(
    st.text("ab/.*[\\0", max_size=5) | st.integers(-2, 2) | st.booleans(),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)


@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from(
        ["name", "source", "weights", "inputs", "examples", "backends", "timeout", "verify.devices", "methods.a"]
    ),
    values,
)
def test_any_job_file_gives_a_plan_or_our_error(folder, key, value):
    file = job_file(folder, "linear")
    file.write_text(file.read_text().replace("[defaults]", "[defaults]\n" + f"{key} = {json.dumps(value)}"))
    try:
        assert convert(file, folder / "out", dry_run=True)
    except exportkit.InputError as error:
        assert str(error)


def test_workers_respect_memory_and_are_spread_over_gpus(folder, monkeypatch):
    jobs = [job(folder, "linear", name=str(number)) for number in range(4)]
    monkeypatch.setattr(executors, "cores", lambda: 4)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"available": 7 << 30}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setattr(executors.Worker, "run", lambda worker, job, out: time.sleep(0.2) or worker._gpu)
    assert executors.default_count(jobs) == 3
    assert sorted(executors.locally(jobs[:3], folder, None)) == ["4", "4", "5"]


SMI = """#!/bin/sh
[ "$1" = -L ] || { echo "0, GPU-a, 5000"; echo "1, GPU-b, [N/A]"; exit; }
echo "GPU 0: NVIDIA L4 (UUID: GPU-a)"
echo "GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-b)"
echo "  MIG 1g.5gb      Device  0: (UUID: MIG-c)"
"""


def test_no_more_workers_than_fit_on_each_gpu_or_mig_instance(folder, monkeypatch, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text(SMI)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(executors, "default_count", lambda jobs: 16)
    assert executors.assign_gpus([job(folder, "linear")] * 16, None) == ["GPU-a", "MIG-c"] * 2


def test_warm_worker_gives_each_job_the_gpus_of_its_moment(folder, monkeypatch, tmp_path):
    (folder / "seeing.py").write_text(
        "import os\ndef build(): raise OSError('on ' + os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    worker, seeing = executors.Worker(1), job(folder, "linear", source="seeing.py:build", name="seeing")
    for name in ("MIG-c", "3"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", name)
        (tmp_path / name / seeing.name).mkdir(parents=True)
        worker.run(seeing, tmp_path / name)
        assert any(f"on {name}" in file.read_text() for file in (tmp_path / name / seeing.name).iterdir())
    worker.close()


def test_ray_retries_a_lost_worker(folder, tmp_path):
    code = """
import sys, ray
from exportkit.batch import convert
ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=80 << 20, log_to_driver=False)
print([result.status for result in convert(sys.argv[1], sys.argv[2], ray=ray.get_runtime_context().gcs_address)])
"""
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    printed = python(
        code, job_file(folder, "loses_its_ray_worker", "linear", "killed"), tmp_path / "out", env=environment
    )
    assert "['exported', 'exported', 'failed']" in printed and (folder / "lost").exists()


def test_invisible_character_in_a_job_file_is_shown(tmp_path):
    (file := tmp_path / "jobs.toml").write_text('[[model]]\nname =\xa0"a"\n', encoding="utf-8")
    with pytest.raises(exportkit.InputError, match=r"line 2.*name =\\xa0"):
        read_jobs(file)


DOWNLOADING = """
import time
from pathlib import Path
import torch

def build(edit):
    if not (file := Path(f"width-{edit}")).exists():
        time.sleep(0.05)
        file.write_text("3")
    model = torch.nn.Linear(6, int(file.read_text()))
    if edit:
        time.sleep(0.05)
        file.write_text("4")
    return model
"""


def test_file_that_a_job_fetches_is_no_change_but_an_edit_after_reading_is(tmp_path):
    (tmp_path / "fetch.py").write_text(DOWNLOADING)
    source = f"{tmp_path / 'fetch.py'}:build"
    jobs = [
        Job(source, name=str(edit), init={"edit": edit}, inputs=["float32[2,6]"], folder=str(tmp_path))
        for edit in (False, True)
    ]
    convert(jobs, tmp_path / "out")
    assert [result.status for result in convert(jobs, tmp_path / "out", dry_run=True)] == ["up to date", "planned"]


def test_interface_gate_and_layout_in_a_job_file(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "data").mkdir()
    torch.save(torch.randn(64, 6), tmp_path / "data" / "a.pt")
    (tmp_path / "jobs.toml").write_text("""
        [[model]]
        name = "served"
        source = "models.py:linear"
        init = { width = 300 }
        inputs = ["float32[64,6]"]
        dynamic_shapes = "static"
        input_names = ["rows"]
        output_names = { output = "y" }
        metadata = { names = "a,b" }
        layout = "triton"
        quantize = { activations = "none" }
        verify = { data = "data", metric = "cosine", at_least = 0.99, ranges = { y = [-inf, 100] } }
    """)

    def once():
        (result,) = convert(tmp_path / "jobs.toml", tmp_path / "out")
        assert not result.error, result.error
        return result

    first = once()
    manifest = exportkit.load(tmp_path / "out" / first.path).manifest
    assert (manifest.precision, manifest.metadata) == ("int8", {"names": "a,b"}) and "cosine is" in str(manifest.report)
    assert 'name: "rows"' in (tmp_path / "out/served/onnx/served/config.pbtxt").read_text()
    assert once().status != first.status
    torch.save(torch.randn(64, 6), tmp_path / "data" / "b.pt")
    assert once().status == first.status
