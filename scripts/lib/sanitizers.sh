# shellcheck shell=bash
# Sourced after lib/common.sh.

# configure_sanitized address|thread: moves `build` to a folder of its own, and configures that with clang.
configure_sanitized() {
  local release=19
  build=${build:?}-$1
  export MPLAN_BUILD_DIR=$build
  install_debian "clang-$release" "libclang-rt-$release-dev" "lld-$release" "llvm-$release"
  install_python test
  # This clang warns of libstdc++ 12's own code.
  MPLAN_WERROR=0 MPLAN_CUDA=0 configure tests "-DMPLAN_SANITIZE=$1" "-DCMAKE_CXX_COMPILER=clang++-$release" \
    "-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld-$release"
}
