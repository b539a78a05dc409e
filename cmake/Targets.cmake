option(MPLAN_WERROR "Treat warnings as errors" OFF)

add_library(mplan_options INTERFACE)
target_include_directories(mplan_options INTERFACE "${PROJECT_SOURCE_DIR}")
# Fused multiply-adds would change the sample order of a blend, and with it the run.
target_compile_options(mplan_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers;-ffp-contract=off>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${MPLAN_WERROR}>>:-Werror>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 warns falsely about most std::string concatenations (its bug 105329).
  target_compile_options(mplan_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict;-Wno-stringop-overflow>")
endif()

# mplan_library(NAME SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...]). mplan_options lists them all in
# its property MPLAN_ARCHIVES.
function(mplan_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC mplan_options ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  set_property(TARGET mplan_options APPEND PROPERTY MPLAN_ARCHIVES lib${name}.a)
endfunction()

# mplan_program(NAME SOURCES ... PRIVATE libraries...). It is installed too, and its `main` uses
# support/cli/program.h.
function(mplan_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PRIVATE")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE mplan_options mplan_cli ${arg_PRIVATE})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  mplan_install_program(${name})
endfunction()

# mplan_test(NAME [GPU_BUT FILTER] SOURCES ... PRIVATE libraries...). Tests run from the source root, and find their
# files relative to it. With GPU_BUT, all that the filter leaves need a GPU. They share one process, since loading
# CUDA's libraries takes seconds.
function(mplan_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "GPU_BUT" "SOURCES;PRIVATE")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE mplan_options ${arg_PRIVATE} GTest::gmock GTest::gtest_main)
  # Test bodies take twice as long to compile when optimised, and run no faster.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  set(filter "*")
  if(arg_GPU_BUT)
    set(filter "${arg_GPU_BUT}")
    add_test(NAME ${name}.needs_a_gpu COMMAND ${name} "--gtest_filter=-${filter}" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
    set_tests_properties(${name}.needs_a_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "This machine has no GPU")
  endif()
  gtest_discover_tests(${name} TEST_FILTER "${filter}" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()
