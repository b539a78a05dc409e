mplan_library(mrun_cuda_kernels
  SOURCES activation.cu assign.cu attention.cu check.cc copy.cu documents.cu fp8.cu grouped.cu head_norm.cu
    loss.cu marks.cu norm.cu norm_backward.cu parameters.cu rope.cu routing.cu rows.cu sums.cu taps.cu
    tokens.cu
  PUBLIC CUDA::cudart
  PRIVATE fmt::fmt)

# These use instructions that no other GPU has, earlier or later.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all|native)")
  add_library(mrun_hopper_kernels OBJECT
    hopper/inputs_bf16.cu hopper/inputs_f16.cu hopper/matrices_bf16.cu hopper/matrices_f16.cu
    hopper/outputs_bf16.cu hopper/outputs_f16.cu hopper/swiglu.cu)
  set_target_properties(mrun_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(mrun_hopper_kernels PRIVATE mplan_options Nvidia::cutlass)
  target_sources(mrun_cuda_kernels PRIVATE $<TARGET_OBJECTS:mrun_hopper_kernels>)
  target_compile_definitions(mrun_hopper_kernels PRIVATE MPLAN_HOPPER_KERNELS)
  target_compile_definitions(mrun_cuda_kernels PUBLIC MPLAN_HOPPER_KERNELS)
endif()

mplan_library(mrun_cuda
  SOURCES attention.cc binder.cc cudnn_parts.cc expert_binder.cc fp8_binder.cc gemm.cc head_norm_binder.cc
    own_products.cc sdpa.cc tap_binder.cc tuning_cache.cc twin.cc
  PUBLIC mrun_kernels mrun_cuda_kernels Nvidia::cublasLt
  PRIVATE mrun_paths mrun_reference Nvidia::cudnn_frontend Torch::cuda)
list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
target_compile_definitions(mrun_cuda INTERFACE "MPLAN_CUDA_ARCHITECTURES=\"${architectures}\"")
# The frontend only builds descriptors, and optimising it makes this file far slower to compile.
set_source_files_properties(sdpa.cc PROPERTIES COMPILE_OPTIONS -O0)
