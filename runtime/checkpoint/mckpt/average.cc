#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/hugging_face/json_file.h"
#include "runtime/checkpoint/hugging_face/model_folder.h"
#include "runtime/checkpoint/mckpt/commands.h"
#include "runtime/checkpoint/mckpt/same_model.h"
#include "runtime/checkpoint/mckpt/staged_folder.h"
#include "runtime/checkpoint/mckpt/weights_checkpoint.h"
#include "support/units.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

// Sums in fp64 and rounds once.
class Mean final : public WeightSource {
 public:
  // Throws unless they are several different checkpoints of one model.
  explicit Mean(const std::vector<std::string>& paths) {
    std::set<fs::path> seen;
    for (const std::string& path : paths) {
      if (IsHuggingFaceFolder(path))
        throw Error("{} is a Hugging Face folder, and no checkpoint; `mckpt import` reads those", path);
      const Checkpoint& added = checkpoints_.emplace_back(FindCheckpoint(path));
      if (!seen.insert(canonical(added.path())).second)
        throw Error("{} is named twice", added.path().string());
      RequireSameModel(checkpoints_.front(), added);
      // The first may record no tokenizer.
      if (with_tokenizer_ != nullptr) RequireSameModel(*with_tokenizer_, added);
      if (added.tokenizer()) with_tokenizer_ = &added;
      if (latest_ == nullptr || added.manifest().position.step >= latest_->manifest().position.step)
        latest_ = &added;
    }
    if (checkpoints_.size() == 1) {
      const fs::path& only = checkpoints_.front().path();
      throw Error("{} is only one checkpoint; name two or more, as in {}", only.string(),
                  (canonical(only).parent_path() / "step-*").string());
    }
  }

  const std::deque<Checkpoint>& checkpoints() const { return checkpoints_; }
  const nlohmann::json& model() const override { return latest_->model(); }
  const Shapes& shapes() const override { return latest_->shapes(); }
  std::optional<TokenizerRecord> tokenizer() const override {
    return with_tokenizer_ != nullptr ? with_tokenizer_->tokenizer() : std::nullopt;
  }

  // Where an export finds the tokenizer. That of a run's checkpoint outlasts the run, and an import has its
  // own.
  std::string origin() const {
    return latest_->manifest().has_optimizer ? latest_->manifest().origin
                                             : canonical(latest_->path()).string();
  }

  void Read(const std::string& parameter, const Box& box, std::span<float> out) override {
    sums_.assign(out.size(), 0);
    for (Checkpoint& checkpoint : checkpoints_) {
      ThrowIfInterrupted();
      checkpoint.Read(parameter, box, out);
      if (!std::ranges::all_of(out, [](float value) { return std::isfinite(value); }))
        throw Error("`{}` in {} is not finite; leave that checkpoint out", parameter,
                    checkpoint.path().string());
      std::ranges::transform(sums_, out, sums_.begin(), std::plus());
    }
    const auto count = static_cast<double>(checkpoints_.size());
    std::ranges::transform(sums_, out.begin(),
                           [count](double sum) { return static_cast<float>(sum / count); });
  }

 private:
  std::deque<Checkpoint> checkpoints_;
  const Checkpoint* latest_ = nullptr;
  const Checkpoint* with_tokenizer_ = nullptr;
  std::vector<double> sums_;
};

}  // namespace

void Run(const AverageCommand& command) {
  Mean mean(command.inputs);
  std::vector<fs::path> inputs;
  nlohmann::json listed;
  for (const Checkpoint& checkpoint : mean.checkpoints()) {
    inputs.push_back(canonical(checkpoint.path()));
    listed.push_back({{"path", inputs.back().string()}, {"step", checkpoint.manifest().position.step}});
  }

  const StagedFolder output(command.output, inputs, command.force);
  WriteWeightsCheckpoint(mean, pb::F32, mean.origin(), output.path());
  WriteDurably(output.path() / kAverageName, JsonText({{"checkpoints", listed}}));
  output.Publish();

  int64_t weights = 0;
  for (const auto& [name, whole] : mean.shapes()) weights += whole.elements();
  fmt::print("wrote {}: the mean of {} checkpoints of {} weights\n", command.output, inputs.size(),
             FormatCount(weights));
}

}  // namespace mplan
