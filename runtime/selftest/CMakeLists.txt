if(MPLAN_CUDA)
  mplan_library(cuda_cases
    SOURCES kernels/case.cc kernels/compare.cc kernels/expert_ops.cc kernels/fp8_ops.cc kernels/judges.cc
            kernels/ops.cc kernels/setup_ops.cc
    PUBLIC mrun_device
    PRIVATE mrun_cuda mrun_reference)
endif()
