set(generated "${PROJECT_BINARY_DIR}/generated")
set(protos "${CMAKE_CURRENT_SOURCE_DIR}/ops.proto" "${CMAKE_CURRENT_SOURCE_DIR}/plan.proto")
set(proto_sources "${generated}/schema/ops.pb.cc" "${generated}/schema/plan.pb.cc")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT ${proto_sources} "${generated}/schema/ops.pb.h" "${generated}/schema/plan.pb.h"
  COMMAND protobuf::protoc "-I${PROJECT_SOURCE_DIR}" "-I${Protobuf_INCLUDE_DIRS}" "--cpp_out=${generated}" ${protos}
  DEPENDS ${protos}
  VERBATIM)
add_library(mplan_proto STATIC ${proto_sources})
target_include_directories(mplan_proto SYSTEM PUBLIC "${generated}")
target_link_libraries(mplan_proto PUBLIC protobuf::libprotobuf)

# Apart, so that a program can use it without Protobuf.
mplan_library(mplan_shell_quote SOURCES shell_quote.cc PRIVATE fmt::fmt)

mplan_library(mplan_schema
  SOURCES bounds.cc fp8_bounds.cc hooks.cc host_memory.cc json_nesting.cc measurement.cc nccl_memory.cc operands.cc
          output_file.cc plan_file.cc plan_upgrade.cc products.cc rank.cc schedule.cc secrets.cc segments.cc
          shape_bounds.cc tap_bounds.cc tensor.cc token_share.cc total_bounds.cc traffic.cc units.cc work.cc
  PUBLIC mplan_proto mplan_shell_quote fmt::fmt
  PRIVATE nlohmann_json::nlohmann_json)
mplan_precompile(mplan_schema)

mplan_library(mplan_selftest_suite SOURCES selftest_suite.cc PRIVATE fmt::fmt nlohmann_json::nlohmann_json)

add_subdirectory(cli)
