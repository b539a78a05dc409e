#include "runtime/checkpoint/mckpt/weights_checkpoint.h"

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/mckpt/commands.h"
#include "runtime/checkpoint/mckpt/transfer.h"

namespace mplan {
namespace {

std::vector<StoredTensor> CheckpointLayout(const Shapes& shapes) {
  std::vector<StoredTensor> tensors;
  for (const auto& [parameter, whole] : shapes) {
    tensors.push_back({.name = StoredName(kWeightsRole, parameter, whole),
                       .shape = {whole.rows, whole.cols},
                       .parts = {{.parameter = parameter, .whole = whole}}});
  }
  return tensors;
}

}  // namespace

void WriteWeightsCheckpoint(WeightSource& source, pb::DType weight_type, const std::string& origin,
                            const std::filesystem::path& folder) {
  const std::vector<StoredTensor> tensors = CheckpointLayout(source.shapes());
  const std::filesystem::path unfinished = UnfinishedPath(folder, 0, "mckpt");
  CreateFolders(unfinished);
  Transfer transfer(source, pb::F32, CountElements(tensors));
  int shards = 0;
  for (const auto& file : CutIntoFiles(tensors, kDefaultShardBytes / sizeof(float)))
    transfer.Write(file, unfinished / ShardName(shards++), SafetensorsWriter::Checksums::kWith);
  WriteManifest({.config = {{"model", source.model()}},
                 .weight_type = weight_type,
                 .origin = origin,
                 .tokenizer = source.tokenizer(),
                 .shapes = source.shapes()},
                shards, unfinished);
  Rename(unfinished, PublishedPath(folder, 0));
}

}  // namespace mplan
