#include <algorithm>
#include <cmath>

#include "compiler/cost/live_memory.h"
#include "compiler/report/json.h"
#include "compiler/report/report.h"
#include "schema/ops/traits.h"
#include "schema/rank.h"

namespace mplan {
namespace {

// page/page.html, with its style and script in place.
constexpr std::string_view kPage =
#include "report/page.inc"
    ;
constexpr std::string_view kDataMark = "{{data}}";
constexpr int kMemoryMoments = 1000;

// [block, micro-batch, start, end, exposed communication] of each call, in microseconds.
Json Calls(const RankTime& timeline) {
  Json calls = Json::array();
  // The main stream's are drawn last, so only communication that they do not hide is seen.
  for (const bool beside : {true, false}) {
    for (const TimedCall& timed : timeline.calls) {
      if ((timed.call.stream != 0) != beside) continue;
      const double exposed = beside || timed.detail == nullptr ? 0 : timed.detail->breakdown.Communication();
      calls.push_back(Json::array({timed.call.block, timed.call.micro_batch, std::llround(timed.start * 1e6),
                                   std::llround(timed.end * 1e6), std::llround(exposed * 1e6)}));
    }
  }
  return calls;
}

// From the errors under "Accuracy" in docs/planning.md.
Json LikelyError(const pb::Plan& plan, const Hardware& hardware) {
  const auto error = [](double share, std::string_view basis) {
    return Json{{"share", share}, {"basis", basis}};
  };
  const pb::Target::Architecture gpu = plan.target().architecture();
  if (gpu != pb::Target::HOPPER && hardware.measured_kernels.empty()) {
    return error(gpu == pb::Target::BLACKWELL ? 0.35 : 0.14,
                 "the mean error on published runs, since the efficiencies are fitted to Hopper");
  }
  if (hardware.kernels != "mrun") return error(0.1, "the mean error on other trainers' published runs");
  if (WorldSize(plan) > 1)
    return error(0.1,
                 "the mean error on other trainers' published runs without FSDP; mrun has not been timed on "
                 "several GPUs");
  return error(hardware.measured_kernels.empty() ? 0.08 : 0.07, "the worst error of 20 runs on one H200");
}

Json PageData(const pb::Plan& plan, const Prediction& prediction) {
  Json data = Report(plan, prediction);
  data.erase("pipeline");
  data["name"] = plan.name();
  data["summary"] = Summarise(plan);
  data["kernels"] = prediction.hardware.measured_kernels.empty() ? prediction.hardware.kernels : "calibrated";
  data["likely_error"] = LikelyError(plan, prediction.hardware);
  data["gpus_per_node"] = plan.placement().gpus_per_node();
  for (int rank = 0; rank < plan.programs_size(); ++rank) {
    const pb::Program& program = plan.programs(rank);
    const RankTime& timeline = prediction.step.ranks[rank];
    Json& stage = data["stages"][rank];
    for (const pb::Block& block : program.blocks()) {
      const bool only_communicates =
          std::ranges::all_of(block.ops(), [](const pb::Op& op) { return TraitsOf(op).communicates(); });
      stage["blocks"].push_back({{"name", block.name()},
                                 {"kind", only_communicates ? "transfer" : block.phases()},
                                 {"chunk", block.chunk()}});
    }
    const ActivationUse parts = MeasureActivations(program);
    stage["activations"] = {{"kept for the backward pass", parts.kept},
                            {"logits", parts.logits},
                            {"the experts' scratch", parts.expert_scratch}};
    stage["calls"] = Calls(timeline);
    stage["live_bytes"] = LiveBytes(program, timeline, prediction.step.seconds, kMemoryMoments);
  }
  return data;
}

}  // namespace

std::string ExplainAsHtml(const pb::Plan& plan, const Prediction& prediction) {
  const size_t mark = kPage.find(kDataMark);
  std::string page(kPage.substr(0, mark));
  // Without "<", no name can end the element that holds the data.
  for (const char c : Dump(PageData(plan, prediction))) {
    if (c == '<') {
      page += "\\u003c";
    } else {
      page += c;
    }
  }
  return page.append(kPage.substr(mark + kDataMark.size()));
}

}  // namespace mplan
