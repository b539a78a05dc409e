#pragma once

// Where captured rows go: a ClickHouse server, by way of a spool on the disk, or a folder of files, or both.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

namespace mplan {

// The password is not among these, so that nothing can print or store it with them. The store reads it from
// DMI_DB_PASSWORD, or from the file that DMI_DB_PASSWORD_FILE names.
struct ClickHouseAddress {
  std::string host;  // Empty: no server.
  int port = 0;      // 0: 8123, or 8443 with TLS. A native port that names the HTTP port is followed.
  bool tls = false;
  std::filesystem::path ca_file;  // Empty: the system's authorities.
  std::string user = "default";
  std::string database = "default";
  std::string table = "dmi_training_tensors";  // The other seven add a suffix to it.
};

// With neither a host nor a capture folder, rows are counted and go nowhere.
struct CaptureStoreSettings {
  std::string model_id;
  ClickHouseAddress server;
  // Rows wait here for the server. Any number of ranks, nodes and runs may share it.
  std::filesystem::path spool_dir = "capture-spool";
  int64_t spool_limit_bytes = int64_t{4} << 30;  // For each rank.
  std::filesystem::path capture_dir;             // The file sink. Empty: none.

  int rank = 0;
  int world_size = 1;

  // A table's rows become a file when they are this large or this old. Large jobs stretch the age.
  int64_t batch_bytes = int64_t{16} << 20;
  std::chrono::milliseconds batch_age = std::chrono::seconds(5);
  // Close() gives up on a server that has taken nothing for this long.
  std::chrono::milliseconds patience = std::chrono::seconds(10);

  // Gets one sentence, without a prefix or a newline, from any thread. Empty: standard error.
  std::function<void(const std::string&)> warn;
};

// Rows only point at their text and bytes, which Add() copies. The store fills in model_id.

// The columns that the three tables of values share. Rows that are equal in every column may be stored once.
struct RowKey {
  std::string_view act_name;
  std::string_view direction;
  std::string_view phase;
  int64_t global_batch_id = 0;
  int32_t dp_rank = 0;
  int32_t microbatch_id = 0;
  int32_t sample_index = 0;
  int32_t layer_no = 0;
  int32_t shard_rank = 0;
  int64_t token_start = 0;
  int64_t token_end = 0;
  int32_t attempt_id = 0;
  int32_t invocation_id = 0;
  int32_t dataset_id = 0;
  int32_t producer_rank = 0;
};

struct TensorRow {
  RowKey key;
  std::string_view dtype;
  std::span<const int64_t> shape;
  std::span<const std::byte> bytes;
};

struct ScalarFloatRow {
  RowKey key;
  double value = 0;
};

struct ScalarIntRow {
  RowKey key;
  int64_t value = 0;
};

struct EvalPhaseBoundaryRow {
  int64_t training_iteration_id = 0;
  std::string_view phase;
  int32_t eval_index = 0;
  std::string_view boundary_type;
  int64_t next_global_batch_id = 0;
};

struct IterationMetadataRow {
  std::string_view phase;
  int64_t global_batch_id = 0;
  int64_t training_iteration_id = 0;
  int32_t eval_index = 0;
  int32_t producer_rank = 0;
  int32_t attempt_id = 0;
  int32_t status = 0;
  int32_t weights_updated = 0;
  int64_t expected_tensor_count = 0;
};

struct PhaseMetadataRow {
  std::string_view phase;
  int64_t training_iteration_id = 0;
  int32_t eval_index = 0;
  int32_t producer_rank = 0;
  std::string_view boundary_type;
  int64_t global_batch_id_start = 0;
  int64_t global_batch_id_end = 0;
  int64_t expected_tensor_count = 0;
};

struct TopologyManifestRow {
  std::string_view manifest_json;
};

struct CaptureTopologyRow {
  int32_t producer_rank = 0;
  int32_t tp_rank = 0;
  int32_t tp_world_size = 0;
  int32_t pp_rank = 0;
  int32_t dp_rank = 0;
  int32_t cp_rank = 0;
  int64_t vocab_partition_size = 0;
  std::string_view weight_layout_json;
};

using CaptureRow =
    std::variant<TensorRow, ScalarFloatRow, ScalarIntRow, EvalPhaseBoundaryRow, IterationMetadataRow,
                 PhaseMetadataRow, TopologyManifestRow, CaptureTopologyRow>;

// Of one rank. They add up over ranks.
struct CaptureCounts {
  int64_t captured = 0;  // Given to Add().
  int64_t in_files = 0;  // Written to the capture folder.
  int64_t sent = 0;      // Taken by the server, with those that earlier attempts left in the spool.
  int64_t spooled = 0;   // Still waiting for the server.
  int64_t lost = 0;      // Kept from a sink by the spool's limit, a failed write or a damaged file.
};

// One line for the end of a run. It names the command that sends what is left, if anything is.
std::string DescribeCapture(const CaptureStoreSettings& settings, const CaptureCounts& counts);

// One rank calls this before training, and tells the others the result: the attempt_id of this start. That is
// 0 the first time, and then one more than any that the folders or the server know for this model id.
//
// It creates the missing tables. It throws Error for what the user must change: a wrong password, port or
// certificate, a table that does not match, a folder that cannot be written. A server that is down, or silent
// for a few seconds, only gets a warning.
int32_t BeginCaptureAttempt(const CaptureStoreSettings& settings);

// One for each rank. Its own threads write and send.
class CaptureStore {
 public:
  // Throws Error if a folder cannot be written or the password cannot be read. Does not wait for the server.
  explicit CaptureStore(CaptureStoreSettings settings);
  // Without Close(), as when a run fails, it puts the rows on the disk and does not wait for the server.
  ~CaptureStore();
  CaptureStore(const CaptureStore&) = delete;
  CaptureStore& operator=(const CaptureStore&) = delete;

  // From any thread. Never waits for the server, and for the disk only when that is a gigabyte behind.
  void Add(const CaptureRow& row);
  // Returns once the rows so far are on the disk. Call it before a checkpoint counts, because the steps up to
  // it will not run again.
  void Flush();
  // Flushes, and sends for as long as the server takes rows, but `at_most`. Nothing may be added
  // afterwards.
  CaptureCounts Close(std::chrono::milliseconds at_most = std::chrono::hours(1));
  // Why rows were first lost. Empty while none is. From any thread.
  std::string CauseOfLoss() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace mplan
