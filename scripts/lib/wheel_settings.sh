#!/usr/bin/env bash
# Usage: wheel_settings.sh compiler|programs
# Prints the settings of a wheel's build, as CMake's code.

# shellcheck source=common.sh
source "$(dirname "$(realpath "$0")")/common.sh"

# A wheel is often built on a login node, and its `torch` is for CUDA 13.
export MPLAN_CUDA=${MPLAN_CUDA:-1} MPLAN_CUDA_MAJOR=13
# Its name says nothing of GPUs, so it is for all of them, and not for this machine's alone.
if [[ ${CI:-} != true ]]; then export CUDAARCHS=${CUDAARCHS:-80-real;90;100-real}; fi
# Nothing of the build that scripts/build keeps may be touched.
build=$cache/no-build
if [[ $1 == programs ]]; then
  create_venv >&2
  "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    die "a wheel needs Python 3.11 or later, and $venv has an older one; remove that folder"
fi
choose_options "$1" >&2
cmake_options+=("-DCMAKE_JOB_POOLS=compile=$(job_count)" -DCMAKE_JOB_POOL_COMPILE=compile)
for option in "${cmake_options[@]}"; do
  if [[ $option =~ ^-D([^=]+)=(.*)$ ]]; then
    echo "set(${BASH_REMATCH[1]} [=[${BASH_REMATCH[2]}]=] CACHE STRING \"\" FORCE)"
  fi
done
