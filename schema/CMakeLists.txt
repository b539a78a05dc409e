set(generated "${PROJECT_BINARY_DIR}/generated")
set(protos "${CMAKE_CURRENT_SOURCE_DIR}/ops.proto" "${CMAKE_CURRENT_SOURCE_DIR}/plan.proto")
set(proto_sources "${generated}/schema/ops.pb.cc" "${generated}/schema/plan.pb.cc")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT ${proto_sources} "${generated}/schema/ops.pb.h" "${generated}/schema/plan.pb.h"
  COMMAND protobuf::protoc "-I${PROJECT_SOURCE_DIR}" "-I${Protobuf_INCLUDE_DIRS}" "--cpp_out=${generated}" ${protos}
  DEPENDS ${protos}
  VERBATIM)

# MPLAN_FOR_EACH_OP(X) expands to X(Message, field) for each kind of op, so that no source lists them by hand.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ops.proto)
file(READ ops.proto op_list)
string(REGEX MATCH "oneof kind {[^}]*" op_list "${op_list}")
string(REGEX MATCHALL "[A-Z][A-Za-z0-9]* [a-z0-9_]+ =" op_list "${op_list}")
list(TRANSFORM op_list REPLACE "(.*) (.*) =" "X(\\1, \\2)")
list(JOIN op_list " " op_list)
file(CONFIGURE OUTPUT "${generated}/schema/op_list.h" CONTENT "#pragma once\n#define MPLAN_FOR_EACH_OP(X) ${op_list}\n")

add_library(mplan_proto STATIC ${proto_sources})
target_include_directories(mplan_proto SYSTEM PUBLIC "${generated}")
target_link_libraries(mplan_proto PUBLIC protobuf::libprotobuf)

mplan_library(mplan_schema
  SOURCES attention_kernels.cc bounds.cc fused_gemm.cc hooks.cc host_memory.cc kernel_support.cc measurement.cc
          nccl_memory.cc operands.cc output_file.cc phases.cc plan_file.cc rank.cc rehearsal.cc schedule.cc secrets.cc seen_keys.cc
          segments.cc tensor.cc token_share.cc total_bounds.cc traffic.cc
          ops/attention.cc ops/capture.cc ops/context.cc ops/definition.cc ops/delta.cc ops/elementwise.cc
          ops/expert_chunks.cc ops/experts.cc ops/fp8.cc ops/grouped.cc ops/linear.cc
          ops/loss.cc ops/movement.cc ops/muon.cc ops/norm.cc ops/rope.cc ops/routing.cc
          ops/sums.cc ops/tokens.cc ops/update.cc
  PUBLIC mplan_proto mplan_support
  PRIVATE nlohmann_json::nlohmann_json)
mplan_precompile(mplan_schema)

add_subdirectory(hugging_face)

mplan_library(mplan_selftest_suite SOURCES selftest_suite.cc PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
