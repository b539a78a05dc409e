mplan_program(mrun
  SOURCES capture_run.cc evaluation_plan.cc main.cc newer_libstdcxx.cc outputs.cc profile.cc rank_run.cc rehearse.cc
          run.cc summary.cc trial.cc
  PRIVATE mrun_calibrate mrun_capture mrun_cluster mrun_launch mrun_train CLI11::CLI11 ${CMAKE_DL_LIBS})

target_sources(mrun PRIVATE selftest.cc)
target_link_libraries(mrun PRIVATE mplan_selftest_suite mrun_selftest)

mplan_library(mrun_libraries SOURCES libraries.cc PRIVATE fmt::fmt Torch::headers)
target_link_libraries(mrun PRIVATE mrun_libraries)
if(TARGET Gloo::gloo)
  target_link_libraries(mrun_libraries PRIVATE Gloo::gloo)
  target_compile_definitions(mrun_libraries PRIVATE MPLAN_GLOO)
endif()
if(MPLAN_CUDA)
  target_link_libraries(mrun_libraries PRIVATE mrun_cuda Nvidia::cudnn_frontend Nvidia::nccl)
endif()
