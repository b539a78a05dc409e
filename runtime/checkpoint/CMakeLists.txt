mplan_library(mrun_file SOURCES file.cc PUBLIC fmt::fmt)

# It takes only headers from LibTorch, so that mckpt starts at once and stays small.
mplan_library(mrun_checkpoint
  SOURCES changes.cc checkpoint.cc floats.cc folder.cc lock.cc manifest.cc pad_token.cc position.cc retention.cc
          safetensors.cc version_1.cc
  PUBLIC mplan_schema mrun_file nlohmann_json::nlohmann_json
  PRIVATE Torch::headers)

add_subdirectory(hugging_face)
add_subdirectory(mckpt)
