#include "runtime/exec/op_marks.h"

#include <gtest/gtest.h>

namespace mplan {
namespace {

pb::Op Gather(const std::string& name) {
  pb::Op op;
  op.set_name(name);
  op.set_stream(1);
  op.mutable_collective()->set_kind(pb::Collective::ALL_GATHER);
  op.mutable_collective()->set_axis(pb::TENSOR);
  return op;
}

TEST(OpMarks, TheMainStreamNamesWhatItAwaitsUntilThatHasEnded) {
  const std::unique_ptr<Device> cpu = OpenCpu();
  Progress progress;
  progress.Attach(*cpu);
  progress.MarkBlock(progress.Add({.activity = "`forward`"}));

  pb::Op gemm;
  gemm.mutable_gemm();
  const pb::Op a = Gather("a");
  const pb::Op b = Gather("b");
  const pb::Op c = Gather("c");
  const std::vector<const pb::Op*> ops = {&a, &a, &b, &c, &gemm, &gemm};
  std::vector<StreamedKernel> kernels;
  kernels.reserve(ops.size());
  for (const pb::Op* op : ops)
    kernels.push_back(
        {.kernel = {.launch = [](Stream) {}}, .stream = static_cast<int>(op->stream()), .name = op->name()});
  kernels.back().after = {2};

  // What a report would say at each wait of the main stream, and whom that is for.
  std::vector<std::pair<std::string, std::string>> reports;
  const std::vector<StreamedKernel> marked = MarkWaits(progress, kernels, ops);
  for (const StreamedKernel& next : marked) {
    for (const int awaited : next.after)
      reports.emplace_back(marked.at(awaited).name, progress.Read().place.activity);
    next.kernel.launch(nullptr);
  }
  EXPECT_EQ(reports,
            (decltype(reports){
                {"b", "waiting in the all-gather `a` over tp or the all-gather `b` over tp, in `forward`"},

                {"c", "waiting in the all-gather `c` over tp, in `forward`"}}));
  EXPECT_FALSE(progress.Read().place.awaits_others);
}

}  // namespace
}  // namespace mplan
