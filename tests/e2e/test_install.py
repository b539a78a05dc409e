"""The installed programs, away from the checkout and as a user without root."""

import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest
import tomllib

from support.completion import programs
from support.product import BIN, IS_SANITIZED, ROOT, TINY_LLAMA, read_metrics, write_config

pytestmark = pytest.mark.skipif(IS_SANITIZED, reason="a sanitized build is not for installing")

NOBODY = 65534
OF_THE_MACHINE = re.compile(
    r"ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|ibverbs|nl-.*|nss_.*|cuda|nvidia.*)\.so.*"
)


@pytest.fixture
def home():
    """pytest's own folders are closed to other users, and are kept, which is too much for LibTorch."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder).resolve()


def as_user(home, script, **variables):
    other = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(home), "OMP_NUM_THREADS": "1"} | variables
    result = subprocess.run(
        ["bash", "-euc", script],
        cwd=home,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
        **other,
    )
    assert result.returncode == 0, result.stderr
    return result


def trace_loading(home):
    return {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(home / "loading")}


def libstdcxx_release(library):
    return max(map(int, re.findall(rb"GLIBCXX_3\.4\.(\d+)", library.read_bytes())))


def foreign_libraries(home, prefix):
    """Those that the installed programs loaded from elsewhere, by name at run time too."""
    loaded = set()
    for log in home.glob("loading.*"):
        text = log.read_text()
        # One process may have been bash before it became the program.
        for part in re.split(r"(?=calling init: \S*/ld-linux)", text):
            if re.search(rf"initialize program: ({'|'.join(programs())})\n", part):
                loaded |= {Path(path).resolve() for path in re.findall(r"calling init: (.*)", part)}
    assert any(path.is_relative_to(prefix) for path in loaded)
    foreign = {path for path in loaded if not path.is_relative_to(prefix)}
    # mrun takes the machine's libstdc++, with its libgcc, where that is newer than its own.
    own = max(map(libstdcxx_release, prefix.glob("**/lib/mplan/libstdc++*")), default=math.inf)
    if any(path.name.startswith("libstdc++") and libstdcxx_release(path) > own for path in foreign):
        foreign = {path for path in foreign if not path.name.startswith(("libstdc++", "libgcc_s"))}
    return sorted(path for path in foreign if not OF_THE_MACHINE.fullmatch(path.name))


@pytest.fixture(scope="module")
def wheels():
    """The small one and the whole."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        made = subprocess.run([ROOT / "scripts/package", folder], capture_output=True, text=True, check=False)
        assert made.returncode == 0, made.stderr[-5000:]
        yield made.stdout.splitlines()


def pip_install(home, wheel):
    """Returns the environment's site-packages."""
    as_user(
        home,
        'python3 -m venv "my env" && "my env/bin/pip" install --no-index --no-deps "$WHEEL"',
        WHEEL=wheel,
    )
    return next(home.glob("my env/lib/python*/site-packages"))


def test_the_small_wheel_compiles_a_preset(home, wheels):
    assert os.path.getsize(wheels[0]) < 10e6
    packages = pip_install(home, wheels[0])
    assert os.listdir(packages / "mplan_compiler/bin") == ["mplan"]
    assert (packages / "mplan_compiler/share/doc/mplan/LICENSE").exists()
    path = f"{home}/my env/bin:/usr/bin:/bin"
    result = as_user(home, "mplan compile llama2-70b -o plan.pb", PATH=path, **trace_loading(home))
    assert "verified" in result.stdout
    assert foreign_libraries(home, packages) == []
    assert as_user(home, "mplan dump plan.pb | head -n 1", PATH=path).stderr == ""


def test_the_whole_wheel_trains_with_its_dependencies_libraries(home, wheels):
    packages = pip_install(home, wheels[1])
    path = f"{home}/my env/bin:/usr/bin:/bin"
    assert "torch/lib is missing" in as_user(home, "! mrun --version", PATH=path).stderr
    for name in ("torch/lib", "nvidia", "pyarrow"):
        shutil.copytree(Path(sysconfig.get_path("platlib"), name), packages / name)
    carried = [each.name for each in packages.glob("mplan/lib/mplan/*")]
    assert not [name for name in carried if re.match("lib(torch|c10|cuda|cudnn|cublas|arrow)", name)]

    shutil.copy(ROOT / "LICENSE", home / "text.txt")
    write_config(home, TINY_LLAMA | {"model.vocab": 257, "data.paths": ["text"], "data.split": [1]})
    result = as_user(
        home,
        f"""
        for program in {" ".join(programs())}; do $program --version; done
        mdata tokenize text.txt -o text
        mplan compile run.toml -o plan.pb
        mplan sbatch plan.pb > job.sh
        mrun plan.pb --device cpu --metrics metrics.jsonl
        """,
        PATH=path,
        **trace_loading(home),
    )
    assert len([record for record in read_metrics(home / "metrics.jsonl") if "loss" in record]) == 3
    # A job's ranks start no Python.
    assert f"{packages}/mplan/bin/mrun" in (home / "job.sh").read_text()
    assert foreign_libraries(home, packages) == []
    if "cuDNN" in result.stdout:
        pinned = (ROOT / "scripts/requirements/nccl-cu13.txt").read_text().split("==")[1]
        assert re.search(rf"NCCL +{pinned}", result.stdout)


def test_the_wheel_asks_for_the_libraries_that_it_is_built_with():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = "".join((ROOT / f"scripts/requirements/{name}.txt").read_text() for name in ("arrow", "build"))
    assert set(project["dependencies"]) < set(re.findall(r"(?m)^\w+==[\d.]+", pins))
    assert sorted(project["scripts"]) == programs()


def test_a_moved_installation_trains(home):
    subprocess.run(["cmake", "--install", BIN.parent, "--prefix", home / "first place"], check=True)
    prefix = (home / "first place").rename(home / 'moved "é"')
    assert sorted(os.listdir(prefix / "bin")) == programs()
    assert sorted(os.listdir(prefix / "share/bash-completion/completions")) == programs()
    assert list(prefix.glob("share/doc/mplan/licenses/torch-*/LICENSE"))
    assert not list(prefix.glob("lib/mplan/libibverbs*"))
    nccl = [path.parent.name for path in prefix.glob("share/doc/mplan/licenses/nvidia_nccl*/License.txt")]

    shutil.copy(ROOT / "LICENSE", home / "text.txt")
    settings = {"model.vocab": 257, "data.paths": ["text"], "data.split": [1], "checkpoint.dir": "saved"}
    write_config(home, TINY_LLAMA | settings)
    # As a cluster's module would put another release in the way.
    (home / "module").mkdir()
    for name in ("libcudnn.so.9", "libcudnn_graph.so.9", "libnccl.so.2"):
        shutil.copy(next(prefix.glob("lib/mplan/libz.so.*")), home / "module" / name)
    result = as_user(
        home,
        """
        LD_LIBRARY_PATH=~/module mrun --version
        mdata tokenize text.txt -o text
        mplan compile llama2-70b -o large.pb
        mplan sbatch large.pb > job.sh
        mplan compile run.toml -o plan.pb
        mrun plan.pb --device cpu --metrics metrics.jsonl
        mckpt export saved -o model --tokenizer bytes
        """,
        PATH=f"{prefix}/bin:/usr/bin:/bin",
        **trace_loading(home),
    )
    assert [record["step"] for record in read_metrics(home / "metrics.jsonl") if "loss" in record] == [
        1,
        2,
        3,
    ]
    assert (home / "model/model.safetensors").exists()
    assert f"{prefix}/bin/mrun" in (home / "job.sh").read_text()
    assert foreign_libraries(home, prefix) == []
    if "cuDNN" in result.stdout:
        assert len(nccl) == 1
        assert re.search(rf"NCCL +{nccl[0].split('-')[1]}\n", result.stdout)
        # Only a GPU makes cuDNN load these.
        for name in (
            "cudnn_engines_precompiled",
            "cudnn_engines_runtime_compiled",
            "nvrtc",
            "nvrtc-builtins",
        ):
            assert list(prefix.glob(f"lib/mplan/lib{name}.so.*"))


@pytest.mark.gpu
def test_an_installation_trains_on_a_gpu(home):
    subprocess.run(["cmake", "--install", BIN.parent, "--prefix", home / "first"], check=True)
    prefix = (home / "first").rename(home / "moved")
    settings = {
        "train.precision": "bf16",
        "cluster.nodes": 2,
        "cluster.gpus_per_node": 2,
        "parallel.tensor": 2,
    }
    write_config(home, TINY_LLAMA | settings | {"model.head_size": 32})
    result = as_user(
        home,
        """
        mplan compile run.toml -o plan.pb
        mrun plan.pb --local --share-gpu --device cuda --metrics metrics.jsonl
        """,
        PATH=f"{prefix}/bin:/usr/bin:/bin",
        **trace_loading(home),
    )
    print(result.stdout)
    assert "NCCL holds" in result.stdout
    assert "fallback" not in result.stdout
    assert len([record for record in read_metrics(home / "metrics.jsonl") if "loss" in record]) == 3
    assert foreign_libraries(home, prefix) == []


@pytest.mark.parametrize(("release", "winner"), [(b"GLIBCXX_3.4.99\0", "module"), (b"", "lib/mplan")])
def test_the_newer_libstdcxx_is_loaded_for_network_plugins(home, release, winner):
    needs = subprocess.run(["ldd", BIN / "mrun"], capture_output=True, text=True, check=True).stdout
    library = Path(re.search(r"libstdc\+\+\S* => (.*) \(", needs)[1])
    for folder, ending in (("lib/mplan", b""), ("module", release)):
        (home / folder).mkdir(parents=True)
        (home / folder / library.name).write_bytes(library.read_bytes() + ending)
    (home / "bin").mkdir()
    shutil.copy(BIN / "mrun", home / "bin")
    folders = f"{home}/module:{os.environ.get('LD_LIBRARY_PATH', '')}"
    variables = os.environ | trace_loading(home) | {"LD_LIBRARY_PATH": folders}
    subprocess.run([home / "bin/mrun", "--help"], env=variables, capture_output=True, check=True)
    (log,) = home.glob("loading.*")
    last = re.findall(r"calling init: (.*libstdc\+\+.*)", log.read_text())[-1]
    assert Path(last).resolve() == home / winner / library.name


def test_the_container_recipes_name_files_that_exist():
    docker = (ROOT / "scripts/containers/Dockerfile").read_text()
    apptainer = (ROOT / "scripts/containers/mplan.def").read_text()
    scripts = [set(re.findall(r"scripts/containers/(\w+)\s(?!-t)", text)) for text in (docker, apptainer)]
    assert scripts == [{"build", "prepare"}] * 2
    assert all(os.access(ROOT / "scripts/containers" / name, os.X_OK) for name in scripts[0])
    copied = set(re.findall(r"(?m)^ +(\S+) /source/$", apptainer))
    assert copied == {
        "CMakeLists.txt",
        "LICENSE",
        "README.md",
        "pyproject.toml",
        "presets",
        "scripts",
        "cmake",
        "docs",
        "wheels",
    } | (set(re.findall(r"add_subdirectory\((\w+)\)", (ROOT / "CMakeLists.txt").read_text())) - {"tests"})
