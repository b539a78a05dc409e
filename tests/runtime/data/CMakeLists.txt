find_package(OpenSSL REQUIRED COMPONENTS Crypto)
mplan_test(data_test
  SOURCES datasets_test.cc history_test.cc megatron_test.cc
  PRIVATE mrun_data nlohmann_json::nlohmann_json OpenSSL::Crypto)
