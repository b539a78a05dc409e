include("${PROJECT_SOURCE_DIR}/cmake/Gloo.cmake")

mplan_library(mrun_comm
  SOURCES fake_collectives.cc fake_links.cc nccl_log.cc variables.cc
  PUBLIC mrun_device
  PRIVATE Threads::Threads Torch::cpu ${CMAKE_DL_LIBS})
if(TARGET Gloo::gloo)
  target_sources(mrun_comm PRIVATE gloo.cc)
  target_link_libraries(mrun_comm PRIVATE Gloo::gloo)
else()
  target_sources(mrun_comm PRIVATE no_gloo.cc)
endif()
if(MPLAN_CUDA)
  target_sources(mrun_comm PRIVATE gpu_copy.cc nccl.cc)
  target_link_libraries(mrun_comm PRIVATE mrun_cuda_kernels Nvidia::nccl)
else()
  target_sources(mrun_comm PRIVATE no_cuda.cc)
endif()
