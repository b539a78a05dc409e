#include "runtime/train/tensor_dump.h"

#include <cstdlib>
#include <limits>
#include <map>

#include "runtime/checkpoint/floats.h"
#include "runtime/checkpoint/safetensors.h"
#include "runtime/train/model_state.h"
#include "schema/segments.h"
#include "schema/state.h"
#include "support/error.h"

namespace mplan {
namespace {

struct LogicalTensor {
  const pb::Parameter* parameter = nullptr;
  std::vector<float> values;
};

using LogicalTensors = std::map<std::string, LogicalTensor>;

std::vector<std::byte> BytesOf(Device& device, View flat, int64_t first, int64_t count) {
  const int64_t size = ElementBytes(flat.dtype);
  std::vector<std::byte> bytes(count * size);
  device.Copy(bytes.data(), flat.data + first * size, count * size);
  device.Synchronize();
  return bytes;
}

std::vector<float> Download(Device& device, View flat, int64_t first, int64_t count) {
  std::vector<float> values(count);
  Widen(BytesOf(device, flat, first, count).data(), flat.dtype, values);
  return values;
}

std::vector<float> DownloadMaster(Device& device, View master, View weights) {
  const int64_t count = master.elements();
  if (master.dtype != pb::I16) return Download(device, master, 0, count);
  std::vector<float> values(count);
  JoinMasters(BytesOf(device, weights, 0, count).data(), BytesOf(device, master, 0, count).data(), values);
  return values;
}

void Scatter(const Rank& rank, const pb::Bucket& bucket, const std::vector<float>& shard,
             const std::string& prefix, double scale, LogicalTensors& tensors) {
  for (const Segment& segment : Segments(rank, bucket, /*shard_only=*/true)) {
    const pb::Parameter& parameter = rank.plan().parameters(segment.parameter);
    LogicalTensor& tensor = tensors[prefix + parameter.name()];
    tensor.parameter = &parameter;
    tensor.values.resize(parameter.rows() * parameter.cols(), std::numeric_limits<float>::quiet_NaN());
    for (int64_t i = 0; i < segment.count; ++i) {
      tensor.values[segment.LogicalIndex(i, static_cast<int64_t>(parameter.cols()))] =
          static_cast<float>(shard[segment.offset + i] / scale);
    }
  }
}

void WriteSafetensors(const LogicalTensors& tensors, const std::filesystem::path& path) {
  std::vector<TensorEntry> entries;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back({.name = name,
                       .shape = {static_cast<int64_t>(tensor.parameter->rows()),
                                 static_cast<int64_t>(tensor.parameter->cols())}});
  }
  // Half a file from a killed run would look edited to the next.
  const std::filesystem::path partial = path.string() + ".partial";
  SafetensorsWriter file(partial, entries, SafetensorsWriter::Checksums::kWith);
  for (const auto& [name, tensor] : tensors) file.Append(std::as_bytes(std::span(tensor.values)));
  file.Finish();
  Rename(partial, path);
}

}  // namespace

std::string DumpName(int64_t step, int rank) {
  return fmt::format("step-{}.rank-{}.safetensors", step, rank);
}

void DumpTensors(const Rank& rank, Device& device, const Executor& executor,
                 const std::filesystem::path& folder, int64_t step, std::optional<double> loss_scale) {
  LogicalTensors tensors;
  for (const pb::Bucket& bucket : rank.program().buckets()) {
    const View master = executor[bucket.master()];
    Scatter(rank, bucket, DownloadMaster(device, master, ShareOfWeights(rank, executor, bucket)), "weights/",
            1, tensors);
    if (!loss_scale || bucket.gradients() == kNoTensor ||
        rank.plan().parameters(static_cast<int>(bucket.pieces(0).parameter())).gradient_free())
      continue;
    const int64_t first = rank.Coordinate(ShareAxis(rank.program(), bucket)) * master.elements();
    Scatter(rank, bucket, Download(device, executor[bucket.gradients()], first, master.elements()),
            "gradients/", *loss_scale, tensors);
  }
  std::error_code reported_by_the_write;
  std::filesystem::create_directories(folder, reported_by_the_write);
  WriteSafetensors(tensors, folder / DumpName(step, rank.index()));
}

bool NamesDump(const std::filesystem::path& path, int rank) {
  const std::string name = path.filename().string();
  return name == DumpName(std::strtoll(&name[name.find('-') + 1], nullptr, 10), rank);
}

bool IsUneditedDump(const std::filesystem::path& path) {
  try {
    SafetensorsReader file(path);
    file.Verify();
    return file.has_checksums();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace mplan
