#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "compiler/config/text.h"
#include "compiler/import/shell/syntax.h"
#include "compiler/import/translate.h"

namespace mplan::importer {
namespace {

constexpr std::string_view kEmbeddingCounts = "account-for-embedding-in-pipeline-split";
constexpr std::string_view kLossCounts = "account-for-loss-in-pipeline-split";

// Megatron-LM can count the embedding and the loss as a layer each.
int64_t LayersToSplit(const Translation& run) {
  return run.draft.Integer("model.layers") + (run.flags.Has(kEmbeddingCounts) ? 1 : 0) +
         (run.flags.Has(kLossCounts) ? 1 : 0);
}

void TranslateStages(const Translation& run) {
  const std::string key = "parallel.stage_layers";
  const int64_t ranks = run.draft.Integer("parallel.pipeline");
  const int64_t chunks = run.draft.Integer("parallel.virtual_stages");
  const int64_t layers = LayersToSplit(run);
  const std::optional<double> first = run.Number("decoder-first-pipeline-num-layers", key);
  const std::optional<double> last = run.Number("decoder-last-pipeline-num-layers", key);
  const bool is_even = !first && !last && layers == run.draft.Integer("model.layers");
  if (is_even || ranks == 1 || ranks * chunks > layers) return;

  const auto at_ends = static_cast<int64_t>(first.value_or(0) + last.value_or(0));
  if (at_ends > layers) return;
  const int64_t others = std::max<int64_t>(ranks - (first ? 1 : 0) - (last ? 1 : 0), 1);
  std::vector<int64_t> by_rank(ranks, (layers - at_ends) / others);
  if (first) by_rank.front() = static_cast<int64_t>(*first);
  if (last) by_rank.back() = static_cast<int64_t>(*last);
  std::vector<int64_t> stages(ranks * chunks);
  for (size_t i = 0; i < stages.size(); ++i) stages[i] = by_rank[i % ranks] / chunks;
  if (std::reduce(stages.begin(), stages.end()) != layers || std::ranges::min(stages) == 0) return;
  stages.front() -= run.flags.Has(kEmbeddingCounts) ? 1 : 0;
  stages.back() -= run.flags.Has(kLossCounts) ? 1 : 0;
  run.draft.Set(key, stages, run.Because("pipeline-model-parallel-size"));
}

// FSDP stands in for ZeRO-2 too, since only it shards the gradients.
void TranslateFsdp(const Translation& run) {
  const auto value_of = [&run](std::string_view name, std::string_view otherwise) {
    const GivenFlag* flag = run.flags.Find(name);
    return flag != nullptr ? std::string_view(flag->values[0]) : otherwise;
  };
  const auto shard_if = [&run](std::string_view name, bool shards_gradients) {
    if (run.flags.Has(name) && shards_gradients) run.draft.Parse("parallel.fsdp", "true", run.Because(name));
  };
  shard_if("use-torch-fsdp2", true);
  shard_if("use-megatron-fsdp",
           value_of("data-parallel-sharding-strategy", "optim_grads_params").starts_with("optim_grads"));
  shard_if("zero-stage", value_of("zero-stage", "") == "2" || value_of("zero-stage", "") == "3");
}

void TranslateLayout(const Translation& run) {
  Draft& draft = run.draft;
  constexpr std::string_view kChunk = "num-layers-per-virtual-pipeline-stage";
  if (const std::optional<double> chunk = run.Number(kChunk, "parallel.virtual_stages")) {
    const int64_t layers = LayersToSplit(run);
    const int64_t round =
        std::min(static_cast<int64_t>(*chunk), layers + 1) * draft.Integer("parallel.pipeline");
    if (round > 0 && layers % round == 0) {
      draft.Set("parallel.virtual_stages", layers / round,
                run.Because(kChunk, fmt::format("Of {} layers each", *chunk)));
    } else if (!draft.IsOverridden("parallel.virtual_stages")) {
      run.session.report.Fail(run.Because(kChunk).place, "bad-flag",
                              fmt::format("`--{}` {} does not divide {} layers over {} pipeline ranks",
                                          kChunk, *chunk, layers, draft.Integer("parallel.pipeline")),
                              {"`--set parallel.virtual_stages=VALUE` gives the key directly"});
    }
  }
  if (const GivenFlag* sizes = run.flags.Find("hierarchical-context-parallel-sizes"))
    draft.Parse("parallel.context_inner", sizes->values[0], run.Because(sizes->name));
  if (const std::optional<double> minutes =
          run.Number("distributed-timeout-minutes", "parallel.timeout_seconds"))
    draft.Parse("parallel.timeout_seconds", FormatValue(*minutes * 60),
                run.Because("distributed-timeout-minutes"));
  if (draft.Integer("parallel.tensor") == 1) draft.Erase("parallel.sequence");
  TranslateFsdp(run);
}

void TranslateBatches(const Translation& run) {
  Draft& draft = run.draft;
  if (!draft.Has("train.global_batch")) {
    const int64_t replica = draft.Integer("parallel.tensor") * draft.Integer("parallel.context") *
                            draft.Integer("parallel.pipeline");
    const int64_t replicas =
        draft.Integer("cluster.nodes") * draft.Integer("cluster.gpus_per_node") / replica;
    draft.Set("train.global_batch", draft.Integer("train.micro_batch") * std::max<int64_t>(replicas, 1),
              run.Because("", "Megatron's default: one micro-batch on each replica"));
  }
  const GivenFlag* ramp = run.flags.Find("rampup-batch-size");
  if (ramp == nullptr) return;
  if (ramp->values.size() != 3) {
    run.session.report.Fail(ramp->place, "bad-flag",
                            "`--rampup-batch-size` needs a start, an increment and a count of samples");
    return;
  }
  size_t next = 0;
  for (const std::string leaf : {"start", "increment", "samples"})
    draft.Parse("train.ramp_up." + leaf, ramp->values[next++], run.Because(ramp->name));
  run.Warn(ramp->name, "version-dependent",
           "the batch ramps up here, but Megatron-LM of 2026 ignores `--rampup-batch-size`",
           {"if yours does, import with `--drop rampup-batch-size`"});
}

void TranslateEvaluation(const Translation& run) {
  const auto copy = [&run](std::string_view flag, const std::string& key, const std::string& fallback) {
    const GivenFlag* given = run.flags.Find(flag);
    run.draft.Parse(key, given != nullptr ? given->values[0] : fallback,
                    run.Because(flag, given != nullptr ? "" : kMegatronsDefault));
  };
  const GivenFlag* steps = run.flags.Find("eval-iters");
  if (steps != nullptr && ParseNumber(steps->values[0]).value_or(0) < 0) {
    run.draft.Parse("train.eval_steps", "0", run.Because(steps->name));
  } else {
    copy("eval-iters", "train.eval_steps", "100");
  }
  // Scripts that never evaluate give intervals such as 0 or -1.
  if (run.draft.Integer("train.eval_steps") > 0) copy("eval-interval", "train.eval_interval", "1000");
}

void TranslateSkippedSteps(const Translation& run) {
  const GivenFlag* steps = run.flags.Find("iterations-to-skip");
  if (steps == nullptr || steps->values.empty()) return;
  run.draft.Parse("train.skip_steps", fmt::format("{}", fmt::join(steps->values, ",")),
                  run.Because(steps->name));
}

void TranslateOptimizerPrecision(const Translation& run) {
  if (!run.flags.Has("bf16")) return;
  const auto is_bf16 = [&run](std::string_view flag, const std::string& key) {
    return IsAmong(run.Text(flag, key).value_or("fp32"), "bf16 torch.bfloat16");
  };
  const std::string gradients = "optimizer.gradient_precision";
  if (run.flags.Has("grad-reduce-in-bf16")) {
    run.draft.Parse(gradients, "bf16", run.Because("grad-reduce-in-bf16"));
  } else if (is_bf16("main-grads-dtype", gradients)) {
    run.draft.Parse(gradients, "bf16", run.Because("main-grads-dtype"));
  }
  const std::string state = "optimizer.state_precision";
  if (is_bf16("exp-avg-dtype", state) && is_bf16("exp-avg-sq-dtype", state))
    run.draft.Parse(state, "bf16", run.Because("exp-avg-dtype"));
}

// Megatron-DeepSpeed's lengths in tokens.
void TranslateTokenCounts(const Translation& run) {
  Draft& draft = run.draft;
  const auto length = static_cast<double>(draft.Integer("model.seq_length"));
  if (const std::optional<double> tokens = run.Number("train-tokens", "train.tokens")) {
    const double samples = draft.Has("train.steps")
                               ? static_cast<double>(draft.Integer("train.steps")) *
                                     static_cast<double>(draft.Integer("train.global_batch"))
                               : static_cast<double>(draft.Integer("train.samples", 0));
    if (samples == 0 || *tokens < samples * length) {
      // The schedule keeps the length that the other flag gave it.
      if (samples > 0 && !draft.Has("optimizer.decay_steps") && !draft.Has("optimizer.decay_samples"))
        draft.Parse("optimizer.decay_samples", FormatValue(samples), run.Because("train-tokens"));
      draft.EraseRivals("train.tokens");
      draft.Parse("train.tokens", FormatValue(*tokens), run.Because("train-tokens"));
    }
  }
  for (const std::string phase : {"warmup", "decay"}) {
    const std::string flag = "lr-" + phase + "-tokens";
    const std::string key = "optimizer." + phase + "_samples";
    if (const std::optional<double> tokens = run.Number(flag, key)) {
      draft.EraseRivals(key);
      draft.Set(key, static_cast<int64_t>(*tokens / length),
                run.Because(flag, fmt::format("{} tokens", *tokens)));
    }
  }
}

}  // namespace

void TranslateTraining(const Translation& run) {
  TranslateLayout(run);
  TranslateStages(run);
  TranslateBatches(run);
  TranslateEvaluation(run);
  TranslateSkippedSteps(run);
  TranslateOptimizerPrecision(run);
  TranslateTokenCounts(run);
  if (run.flags.Has("exit-interval"))
    run.Warn("exit-interval", "ignored-flag", "despite `--exit-interval`, the run goes on to its last step",
             {"`mrun --stop-after STEP` stops it earlier"});
  if (const GivenFlag* scale = run.flags.Find("loss-scale")) {
    run.draft.EraseRivals("optimizer.loss_scale.fixed");
    run.draft.Parse("optimizer.loss_scale.fixed", scale->values[0], run.Because(scale->name));
  }
}

}  // namespace mplan::importer
