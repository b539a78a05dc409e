mplan_library(mrun_capture_settings SOURCES settings.cc PUBLIC mplan_schema mrun_capture_store PRIVATE mrun_paths)

mplan_library(mrun_capture
  SOURCES conveyor.cc delivery.cc recorder.cc
  PUBLIC mrun_capture_settings mrun_data mrun_exec
  PRIVATE nlohmann_json::nlohmann_json Threads::Threads)
