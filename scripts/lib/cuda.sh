# shellcheck shell=bash
# Chooses a CUDA for this machine, and installs it with the LibTorch that suits it. Sourced by lib/common.sh.

cached_toolkit=${cache:?}/cuda/nvidia/cu13
cuda12_wheels=$cache/cuda12

# "80;90" for a machine with A100s and H100s, and nothing for one without a GPU.
gpu_architectures() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    grep -Ex '[0-9]+\.[0-9]+' | tr -d . | sort -u | paste -sd ';' || true
}

# Of such a list, those that the kernels compile for: Turing and later.
supported_architectures() {
  tr ';' '\n' <<<"$1" | awk '$1 >= 75' | paste -sd ';'
}

# "535", and nothing on a machine without a driver.
driver_release() {
  nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -En '1s/^([0-9]+)\..*/\1/p' || true
}

find_nvcc() {
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v "${CUDACXX:-nvcc}" || true
}

# has_release NVCC PATTERN
has_release() {
  [[ -n $1 && $("$1" --version) =~ release\ $2 ]]
}

# Its runtime must be no older than LibTorch's.
is_recent_cuda12() {
  has_release "$1" '12\.[89],'
}

# cuda_major NVCC
cuda_major() {
  local driver
  driver=$(driver_release)
  if [[ -n ${MPLAN_CUDA_MAJOR:-} ]]; then
    echo "$MPLAN_CUDA_MAJOR"
  elif ((${driver:-580} < 580)) && is_recent_cuda12 "$1"; then
    echo 12
  else
    echo 13
  fi
}

# Only a warning, because NVIDIA's compatibility package lets an older driver serve.
warn_of_old_driver() {
  local major=$1 driver oldest=525 advice=
  driver=$(driver_release)
  if [[ $major == 13 ]]; then oldest=580 advice="; docs/install.md shows how to build with CUDA 12"; fi
  ((${driver:-$oldest} < oldest)) || return 0
  say "warning: CUDA $major needs NVIDIA's driver $oldest or later, and with $driver mrun may not find the GPU$advice"
}

# Lays NVIDIA's compiler wheels and PyTorch's CUDA libraries out as one toolkit.
assemble_cuda_toolkit() {
  local libraries library
  libraries=$(site_packages)/nvidia/cu13
  rm -rf "$cache/cuda"
  pip_install cuda-compiler --no-deps --target "$cache/cuda"
  cp -rsf "$libraries/include" "$libraries/lib" "$cached_toolkit"
  # Wheels hold no symbolic links, and nvcc and the linker look for these names.
  ln -s lib "$cached_toolkit/lib64"
  for library in "$cached_toolkit"/lib/*.so.*; do
    ln -sf "${library##*/}" "${library%.so.*}.so"
  done
}

install_cuda_toolkit() {
  run_once "$cache/cuda/installed" "$(pins_of cuda-compiler) $(pins_of build) $(site_packages)" assemble_cuda_toolkit
}

# Apart from the venv, whose PyTorch the tests use.
unpack_cuda12_wheels() {
  local list
  rm -rf "$cuda12_wheels"
  say "installing LibTorch for CUDA 12"
  # The constraints are those of the other PyTorch.
  "${venv:?}/bin/python" -m pip install --disable-pip-version-check --no-compile --no-warn-conflicts \
    --target "$cuda12_wheels" -r "${requirements:?}/cuda12.txt" >&2
  for list in cudnn-frontend cutlass; do pip_install "$list" --no-deps --target "$cuda12_wheels"; done
}

install_cuda12_wheels() {
  create_venv
  run_once "$cuda12_wheels/installed" "$(pins_of cuda12) $(pins_of cudnn-frontend) $(pins_of cutlass)" \
    unpack_cuda12_wheels
}

# unpack_nccl NAME
unpack_nccl() {
  rm -rf "${cache:?}/$1"
  pip_install "$1" --no-deps --target "$cache/$1"
}

# install_nccl NAME: into that folder of the cache, since PyTorch pins an older one in the venv.
install_nccl() {
  run_once "$cache/$1/installed" "$(<"$requirements/$1.txt")" unpack_nccl "$1"
}

# CMake answers a new compiler by dropping its cache, and with it the options that it was given.
forget_other_cuda_compiler() {
  local earlier
  earlier=$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "${build:?}/CMakeCache.txt" 2>/dev/null || true)
  if [[ -n $earlier && $earlier != "$1" ]]; then rm -rf "$build/CMakeCache.txt" "$build/CMakeFiles"; fi
}

use_venv_torch() {
  install_python build
  cmake_options+=("-DMPLAN_TORCH_DIR=$(site_packages)/torch")
}

# use_cuda MAJOR NVCC. LibTorch brings CUDA's libraries, and one program cannot mix two major versions.
use_cuda() {
  local major=$1 nvcc=$2
  case $major in
    12)
      is_recent_cuda12 "$nvcc" ||
        die "CUDA 12 needs nvcc 12.8 or 12.9 in PATH or CUDACXX, and PyPI has none; see docs/install.md"
      install_cuda12_wheels
      cmake_options+=("-DMPLAN_TORCH_DIR=$cuda12_wheels/torch")
      ;;
    13)
      use_venv_torch
      install_python cudnn-frontend --no-deps
      install_python cutlass --no-deps
      if ! has_release "$nvcc" '13\.'; then
        install_cuda_toolkit
        nvcc=$cached_toolkit/bin/nvcc
      fi
      ;;
    *) die "MPLAN_CUDA_MAJOR is '$major'; set it to 12 or 13" ;;
  esac
  install_nccl "nccl-cu$major"
  cmake_options+=("-DMPLAN_NCCL_DIR=$cache/nccl-cu$major/nvidia/nccl")
  forget_other_cuda_compiler "$nvcc"
  warn_of_old_driver "$major"
  say "building for CUDA $major with $nvcc"
  cmake_options+=(-DMPLAN_CUDA=ON "-DCMAKE_CUDA_COMPILER=$nvcc")
}

# Appends the settings of CUDA and LibTorch to cmake_options.
choose_cuda() {
  local nvcc present architectures wanted=0
  nvcc=$(find_nvcc)
  present=$(gpu_architectures)
  architectures=$(supported_architectures "$present")
  if [[ -n $present && -z $architectures ]]; then
    say "this machine's GPU is too old for the kernels: its architecture is $present"
  elif [[ -n $nvcc$architectures${MPLAN_CUDA_MAJOR:-}${CUDAARCHS:-} ]]; then
    wanted=1
  fi
  wanted=${MPLAN_CUDA:-$wanted}
  [[ $wanted == [01] ]] || die "MPLAN_CUDA is '$wanted'; set it to 0 or 1"
  if [[ $wanted == 0 ]]; then
    say "building without CUDA, so mrun will train on the CPU"
    use_venv_torch
    cmake_options+=(-DMPLAN_CUDA=OFF)
    return
  fi
  use_cuda "$(cuda_major "$nvcc")" "$nvcc"
  architectures=${CUDAARCHS:-$architectures}
  if [[ -z $architectures && ${CI:-} == true ]]; then architectures=90; fi
  if [[ -n $architectures ]]; then
    say "building for GPU architecture $architectures"
    cmake_options+=("-DCMAKE_CUDA_ARCHITECTURES=$architectures")
  else
    cmake_options+=(-UCMAKE_CUDA_ARCHITECTURES)
  fi
}
