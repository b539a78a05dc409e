"""What the set-up scripts decide on other machines, whose tools are stood in for by shell functions."""

import os
import subprocess

import pytest

from support.product import ROOT


def shell(folder, commands, check=True):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "MPLAN_BUILD_DIR": str(folder)}
    command = ["bash", "-c", f"source scripts/lib/common.sh\n{commands}"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=check)


def choose_cuda(folder, capabilities, driver, nvcc="", major="", check=True, architectures=""):
    return shell(
        folder,
        f"""
        MPLAN_CUDA_MAJOR={major} CUDAARCHS="{architectures}"
        nvidia-smi() {{
          if [[ $1 == *compute_cap ]]; then printf '%s\\n' {capabilities}; else echo {driver}; fi
        }}
        find_nvcc() {{ echo {nvcc and "site_nvcc"}; }}
        site_nvcc() {{ echo "Cuda compilation tools, release {nvcc}, V{nvcc}.1"; }}
        site_packages() {{ echo venv; }}
        install_cuda12_wheels() {{ :; }}
        install_python() {{ :; }}
        install_nccl() {{ :; }}
        install_cuda_toolkit() {{ :; }}
        cmake_options=()
        choose_cuda
        printf '%s\\n' "${{cmake_options[@]}}"
        """,
        check,
    )


@pytest.mark.parametrize(
    ("capabilities", "option"),
    [
        ("", "-DMPLAN_CUDA=OFF"),
        ("7.0 7.0", "-DMPLAN_CUDA=OFF"),
        ("6.1 9.0", "-DCMAKE_CUDA_ARCHITECTURES=90"),
        ("9.0 8.0 9.0", "-DCMAKE_CUDA_ARCHITECTURES=80;90"),
    ],
)
def test_the_build_is_for_the_gpus_that_cuda_supports(tmp_path, capabilities, option):
    result = choose_cuda(tmp_path, capabilities, "580.65.06")
    assert option in result.stdout.splitlines()
    assert "warning" not in result.stderr


@pytest.mark.parametrize(
    ("driver", "nvcc", "major", "torch", "warning"),
    [
        ("580.65.06", "12.8", "", "=venv/torch", None),
        ("535.183.01", "12.8", "", "/cuda12/torch", None),
        ("580.65.06", "12.9", "12", "/cuda12/torch", None),
        ("535.183.01", "12.4", "", "=venv/torch", "CUDA 13 needs NVIDIA's driver 580 or later, and with 535"),
        ("535.183.01", "", "", "=venv/torch", "how to build with CUDA 12"),
        ("470.82.01", "12.8", "", "/cuda12/torch", "CUDA 12 needs NVIDIA's driver 525 or later"),
    ],
)
def test_an_old_driver_gets_cuda_12_or_a_warning(tmp_path, driver, nvcc, major, torch, warning):
    result = choose_cuda(tmp_path, "8.0", driver, nvcc, major)
    assert any(option.endswith(torch) for option in result.stdout.splitlines())
    assert warning in result.stderr if warning else "warning" not in result.stderr


@pytest.mark.parametrize(
    ("nvcc", "major", "message"),
    [("13.0", "12", "needs nvcc 12.8 or 12.9"), ("12.8", "11", "set it to 12 or 13")],
)
def test_a_cuda_that_cannot_be_had_is_refused(tmp_path, nvcc, major, message):
    result = choose_cuda(tmp_path, "", "", nvcc, major, check=False)
    assert result.returncode == 1
    assert message in result.stderr


def test_the_architectures_can_be_chosen(tmp_path):
    result = choose_cuda(tmp_path, "9.0", "580.65.06", architectures="80;89")
    assert "-DCMAKE_CUDA_ARCHITECTURES=80;89" in result.stdout.splitlines()


@pytest.mark.parametrize("major", ["12", "13"])
def test_each_cuda_gets_its_own_nccl(tmp_path, major):
    options = choose_cuda(tmp_path, "9.0", "580.65.06", "12.9", major).stdout.splitlines()
    assert f"-DMPLAN_NCCL_DIR={tmp_path}/.cache/mplan/nccl-cu{major}/nvidia/nccl" in options
    assert f"nvidia-nccl-cu{major}==2.32." in (ROOT / f"scripts/requirements/nccl-cu{major}.txt").read_text()


def test_a_package_that_apt_lacks_does_not_stop_the_others(tmp_path):
    result = shell(
        tmp_path,
        """
        dpkg-query() { :; }
        sudo() { "$@"; }
        env() { "${@:2}"; }
        apt-cache() { [[ $2 != absent ]] && echo "Package: $2"; }
        apt-get() { echo "$@"; }
        install_debian first absent last
        """,
    )
    assert result.stdout.endswith("--no-install-recommends first last\n")
    assert "apt has no absent here" in result.stderr


def test_clickhouse_is_unpacked_once_and_never_installed(tmp_path):
    result = shell(
        tmp_path,
        """
        apt-cache() { echo "Version: 1"; }
        apt-get() {
          case "$*" in
            "install --simulate "*) printf '%s\\n' "Inst library (1)" "Conf library (1)" ;;
            *" download -qq "*) for name in "${@:5}"; do touch "$name.deb"; done ;;
            *) echo "apt-get $*" ;;
          esac
        }
        dpkg-deb() { echo "$1 ${2##*/}"; }
        install_clickhouse
        install_clickhouse
        """,
    )
    assert result.stdout.splitlines() == ["--extract clickhouse-server.deb", "--extract library.deb"]
