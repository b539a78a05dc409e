mplan_test(cuda_kernel_test GPU_BUT "OpenGpu.*"
  SOURCES device_test.cc documents_test.cc experts_test.cc fp8_test.cc head_norm_test.cc kernels_test.cc
          libraries_test.cc own_products_test.cc taps_test.cc
  PRIVATE cuda_cases mrun_cuda)
