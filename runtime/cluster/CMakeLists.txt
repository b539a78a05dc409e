mplan_library(mrun_cluster
  SOURCES bandwidth.cc connect.cc peer_memory.cc rdma.cc report.cc
  PUBLIC mrun_launch
  PRIVATE nlohmann_json::nlohmann_json)
