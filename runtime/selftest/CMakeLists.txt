mplan_library(mrun_selftest
  SOURCES collective_check.cc dumps.cc rank_checks.cc report.cc
  PUBLIC mrun_launch
  PRIVATE mrun_checkpoint mrun_train)
if(MPLAN_CUDA)
  # MPLAN_FOR_EACH_FAMILY(X) expands to X(Name) for each folder of kernels that has cases.
  file(GLOB family_cases CONFIGURE_DEPENDS ../kernels/*/cases.cc)
  file(GLOB further_cases CONFIGURE_DEPENDS ../kernels/*/*_cases.cc)
  foreach(path IN LISTS family_cases)
    string(REGEX MATCH "/([a-z])([a-z0-9]*)/cases.cc$" matched "${path}")
    string(TOUPPER "${CMAKE_MATCH_1}" initial)
    string(APPEND families " X(${initial}${CMAKE_MATCH_2})")
  endforeach()
  file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/runtime/kernels/families.h"
    CONTENT "#pragma once\n#define MPLAN_FOR_EACH_FAMILY(X)${families}\n")

  # The kernels' own tests and benchmarks build on these too.
  mplan_library(cuda_cases
    SOURCES kernels/case.cc kernels/compare.cc kernels/coverage.cc kernels/table.cc ${family_cases} ${further_cases}
    PUBLIC mrun_device
    PRIVATE mrun_cuda mrun_reference)
  target_sources(mrun_selftest PRIVATE kernel_check.cc)
  target_link_libraries(mrun_selftest PRIVATE cuda_cases mrun_cuda Torch::cpu)
else()
  target_sources(mrun_selftest PRIVATE no_cuda.cc)
endif()
