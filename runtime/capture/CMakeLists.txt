mplan_library(mrun_capture_flags SOURCES flags.cc PRIVATE fmt::fmt)

mplan_library(mrun_capture_settings
  SOURCES fixed_choices.cc settings.cc
  PUBLIC mplan_schema mrun_capture_flags mrun_capture_store
  PRIVATE mplan_shell_quote mrun_paths nlohmann_json::nlohmann_json)

mplan_library(mrun_capture
  SOURCES conveyor.cc delivery.cc recorder.cc
  PUBLIC mrun_capture_settings mrun_data mrun_exec
  PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
