add_library(planted_faults MODULE planted_faults.cc)
target_link_libraries(planted_faults PRIVATE mplan_options ${CMAKE_DL_LIBS})
set_target_properties(planted_faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/lib")

if(MPLAN_CUDA)
  mplan_test(kernel_coverage_test SOURCES coverage_test.cc PRIVATE cuda_cases)
endif()
