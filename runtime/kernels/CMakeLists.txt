mplan_library(mrun_kernels SOURCES binding.cc update_rule.cc PUBLIC mplan_schema)

# Each folder but reference/ and cuda/ is a family of ops, and a file's name says which library it joins.
file(GLOB reference_sources CONFIGURE_DEPENDS reference/*.cc */reference.cc)
mplan_library(mrun_reference SOURCES ${reference_sources} PUBLIC mrun_kernels PRIVATE Torch::cpu)
if(NOT MPLAN_CUDA)
  return()
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS */*.cu cuda/check.cc)
mplan_library(mrun_cuda_kernels SOURCES ${kernel_sources} PUBLIC CUDA::cudart PRIVATE fmt::fmt)

# These use instructions that no other GPU has, earlier or later.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all|native)")
  file(GLOB hopper_sources CONFIGURE_DEPENDS */sm90/*.cu)
  add_library(mrun_hopper_kernels OBJECT ${hopper_sources})
  set_target_properties(mrun_hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(mrun_hopper_kernels PRIVATE mplan_options Nvidia::cutlass)
  target_sources(mrun_cuda_kernels PRIVATE $<TARGET_OBJECTS:mrun_hopper_kernels>)
  target_compile_definitions(mrun_hopper_kernels PRIVATE MPLAN_HOPPER_KERNELS)
  target_compile_definitions(mrun_cuda_kernels PUBLIC MPLAN_HOPPER_KERNELS)
endif()

file(GLOB case_sources CONFIGURE_DEPENDS */*cases.cc)
file(GLOB bind_sources CONFIGURE_DEPENDS */*.cc)
list(REMOVE_ITEM bind_sources ${reference_sources} ${kernel_sources} ${case_sources})
mplan_library(mrun_cuda
  SOURCES ${bind_sources}
  PUBLIC mrun_kernels mrun_cuda_kernels Nvidia::cublasLt
  PRIVATE mrun_paths mrun_reference Nvidia::cudnn_frontend Torch::cuda)

list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
target_compile_definitions(mrun_cuda INTERFACE "MPLAN_CUDA_ARCHITECTURES=\"${architectures}\"")

# The frontend only builds descriptors, and optimising it makes this file far slower to compile.
set_source_files_properties(attention/sdpa.cc PROPERTIES COMPILE_OPTIONS -O0)
