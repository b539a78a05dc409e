include("${PROJECT_SOURCE_DIR}/cmake/EmbedPresets.cmake")
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/embedded")
mplan_embed_presets("${PROJECT_SOURCE_DIR}/presets" "${embedded}/presets/models.inc")
mplan_embed_presets("${PROJECT_SOURCE_DIR}/presets/clusters" "${embedded}/presets/clusters.inc")

# Only the headers: the packaged target would make mplan depend on a shared library.
find_path(MPLAN_TOML_INCLUDE_DIR toml++/toml.h REQUIRED)

mplan_library(mplan_config
  SOURCES captured_layers.cc check_attention.cc check_batches.cc check_capture.cc check_experts.cc check_fp8.cc
          check_layout.cc check_model.cc check_run.cc config.cc config_json.cc diagnostics.cc document.cc json_schema.cc
          key.cc keys.cc keys_attention.cc keys_capture.cc keys_experts.cc keys_layout.cc keys_model.cc
          keys_optimizer.cc keys_positions.cc keys_run.cc layer.cc layer_specs.cc parameter_rules.cc
          limits.cc offers.cc phase_settings.cc phase_tables.cc phases.cc plan_settings.cc presets.cc reference.cc
          resolve.cc review.cc run_length.cc secret_lines.cc sources.cc stack.cc suggest.cc syntax.cc text.cc values.cc
  PUBLIC mplan_schema
  PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(mplan_config SYSTEM PRIVATE "${MPLAN_TOML_INCLUDE_DIR}" "${embedded}")
set_source_files_properties(document.cc PROPERTIES
  COMPILE_DEFINITIONS "TOML_HEADER_ONLY=1;TOML_EXCEPTIONS=0;TOML_ENABLE_FORMATTERS=0")
