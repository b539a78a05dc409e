#include <fmt/format.h>
#include <google/protobuf/unknown_field_set.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <chrono>
#include <cmath>

#include "runtime/telemetry/reporters.h"
#include "runtime/telemetry/sink.h"
#include "runtime/telemetry/tf_record.h"

namespace mplan {
namespace {

// A message built from field numbers. Those below are from TensorBoard's event.proto and summary.proto.
using ProtoFields = google::protobuf::UnknownFieldSet;
constexpr int kEventWallTime = 1;
constexpr int kEventStep = 2;
constexpr int kEventFileVersion = 3;
constexpr int kEventSummary = 5;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kValueSimpleValue = 2;

double WallTime() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string Serialize(const ProtoFields& message) {
  std::string bytes;
  std::ignore = message.SerializeToString(&bytes);
  return bytes;
}

void AddScalar(ProtoFields& summary, const std::string& tag, double number) {
  ProtoFields value;
  value.AddLengthDelimited(kValueTag, tag);
  value.AddFixed32(kValueSimpleValue, std::bit_cast<uint32_t>(static_cast<float>(number)));
  summary.AddLengthDelimited(kSummaryValue, Serialize(value));
}

void AddRouting(ProtoFields& summary, const RoutingRecord& routing, bool skipped) {
  if (routing.balance_loss && !skipped) AddScalar(summary, "experts/balance_loss", *routing.balance_loss);
  if (routing.z_loss && !skipped) AddScalar(summary, "experts/z_loss", *routing.z_loss);
  AddScalar(summary, "experts/dropped_tokens", static_cast<double>(routing.dropped_tokens));
  AddScalar(summary, "experts/dropped_fraction", routing.dropped_fraction);
  AddScalar(summary, "experts/load_max", routing.load_max);
  AddScalar(summary, "experts/load_min", routing.load_min);
  if (routing.rank_load_max) AddScalar(summary, "experts/rank_load_max", *routing.rank_load_max);
}

void AddLayerNorms(ProtoFields& summary, const LayerNorms& norms) {
  for (size_t row = 0; row < norms.weights.size(); ++row) {
    std::string name = row == 0 ? "embedding" : fmt::format("layer_{}", row - 1);
    if (row + 1 == norms.weights.size()) name = "head";
    AddScalar(summary, "grad_norm/" + name, norms.gradients[row]);
    AddScalar(summary, "weight_norm/" + name, norms.weights[row]);
    AddScalar(summary, "update_norm/" + name, norms.updates[row]);
  }
}

// TensorBoard reads a folder's files in order of their names, so the time comes first.
std::string FileName() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("events.out.tfevents.{:.6f}.{}.{}", WallTime(), host.data(), getpid());
}

class EventFile final : public Reporter {
 public:
  explicit EventFile(const std::filesystem::path& folder) : sink_(folder / FileName()) {
    WriteEvent(0, kEventFileVersion, "brain.Event:2");
  }

  void Report(const StepRecord& record) override {
    ProtoFields summary;
    if (!record.skipped) {
      AddScalar(summary, "train/loss", record.loss);
      for (const auto& [name, loss] : record.other_losses) AddScalar(summary, "train/" + name, loss);
      AddScalar(summary, "train/grad_norm", record.grad_norm);
    }
    AddScalar(summary, "train/lr", record.lr);
    AddScalar(summary, "train/batch", static_cast<double>(record.batch));
    AddScalar(summary, "train/consumed_tokens", static_cast<double>(record.consumed_tokens));
    if (record.loss_scale) AddScalar(summary, "train/loss_scale", *record.loss_scale);
    if (record.routing) AddRouting(summary, *record.routing, record.skipped);
    if (record.layer_norms) AddLayerNorms(summary, *record.layer_norms);
    AddScalar(summary, "system/tokens_per_s", record.tokens_per_s);
    AddScalar(summary, "system/step_seconds", record.step_seconds);
    if (record.mfu) AddScalar(summary, "system/mfu", *record.mfu);
    if (record.device_bytes)
      AddScalar(summary, "system/device_bytes", static_cast<double>(*record.device_bytes));
    WriteEvent(record.step, kEventSummary, Serialize(summary));
  }

  void Report(const EvaluationRecord& record) override {
    ProtoFields summary;
    if (record.is_whole) {
      AddScalar(summary, record.split + "/loss", record.loss);
      AddScalar(summary, record.split + "/perplexity", std::exp(record.loss));
    }
    if (!record.source.empty()) AddScalar(summary, record.split + "_by_source/" + record.source, record.loss);
    WriteEvent(record.step, kEventSummary, Serialize(summary));
  }

 private:
  void WriteEvent(int64_t step, int field, const std::string& content) {
    ProtoFields event;
    event.AddFixed64(kEventWallTime, std::bit_cast<uint64_t>(WallTime()));
    event.AddVarint(kEventStep, step);
    event.AddLengthDelimited(field, content);
    sink_.Write(FrameRecord(Serialize(event)));
  }

  Sink sink_;
};

}  // namespace

std::unique_ptr<Reporter> OpenEventFile(const std::filesystem::path& folder) {
  return std::make_unique<EventFile>(folder);
}

}  // namespace mplan
