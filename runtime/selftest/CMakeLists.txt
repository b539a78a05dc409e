mplan_library(mrun_selftest
  SOURCES collective_check.cc dumps.cc rank_checks.cc report.cc
  PUBLIC mrun_launch
  PRIVATE mrun_checkpoint mrun_train)
if(MPLAN_CUDA)
  # The kernels' own tests and benchmarks build on these too.
  mplan_library(cuda_cases
    SOURCES kernels/case.cc kernels/compare.cc kernels/coverage.cc kernels/expert_ops.cc kernels/fp8_ops.cc
            kernels/judges.cc kernels/ops.cc kernels/setup_ops.cc kernels/table.cc
    PUBLIC mrun_device
    PRIVATE mrun_cuda mrun_reference)
  target_sources(mrun_selftest PRIVATE kernel_check.cc)
  target_link_libraries(mrun_selftest PRIVATE cuda_cases mrun_cuda)
else()
  target_sources(mrun_selftest PRIVATE no_cuda.cc)
endif()
