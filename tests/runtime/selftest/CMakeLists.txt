foreach(name IN ITEMS corrupt_rank planted_faults slow_rank)
  add_library(${name} MODULE ${name}.cc)
  target_link_libraries(${name} PRIVATE mplan_options ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/lib")
  if(MPLAN_SANITIZE)  # It is also preloaded into the programs that start mrun, which have no sanitizer.
    target_compile_options(${name} PRIVATE -fno-sanitize=all)
    target_link_options(${name} PRIVATE -fno-sanitize=all)
  endif()
endforeach()

if(MPLAN_CUDA)
  mplan_test(kernel_coverage_test SOURCES coverage_test.cc PRIVATE cuda_cases)
endif()
