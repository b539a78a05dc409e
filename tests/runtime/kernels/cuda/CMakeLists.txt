mplan_test(cuda_kernel_test GPU_BUT "OpenGpu.*"
  SOURCES attention_test.cc delta_test.cc device_test.cc documents_test.cc experts_test.cc fp8_test.cc
          kernels_test.cc linear_test.cc table_test.cc taps_test.cc
  PRIVATE cuda_cases mrun_cuda)
