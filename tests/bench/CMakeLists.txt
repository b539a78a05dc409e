if(MPLAN_CUDA)
  add_executable(kernel_bench kernel_bench.cc)
  target_link_libraries(kernel_bench PRIVATE cuda_cases mrun_cuda mrun_device)
  set_target_properties(kernel_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
endif()

add_executable(simulate_with simulate_with.cc)
target_link_libraries(simulate_with PRIVATE mplan_compiler)
set_target_properties(simulate_with PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
