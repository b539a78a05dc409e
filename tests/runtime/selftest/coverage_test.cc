#include "runtime/selftest/kernels/coverage.h"

#include <gmock/gmock.h>

namespace mplan {
namespace {

using testing::Contains;
using testing::IsEmpty;

TEST(KernelCoverage, EveryKernelHasACase) { EXPECT_THAT(Uncovered(KernelChecks()), IsEmpty()); }

TEST(KernelCoverage, NamesWhatIsLeftOut) {
  std::vector<KernelCheck> checks = KernelChecks();
  std::erase_if(checks, [](const KernelCheck& check) {
    return check.needs != KernelCheck::Needs::kNothing || check.name.ends_with("routers");
  });
  const std::vector<std::string> missing = Uncovered(checks);
  for (const char* label : {"top_k", "quantize", "gemm.a_scale", "rope.transposed",
                            "Hopper's swiglu_gemm in bf16", "Hopper's grouped_weight_gradient in fp16",
                            "Hopper's attention in bf16", "Hopper's delta_net_backward in fp16"})
    EXPECT_THAT(missing, Contains(label));
}

}  // namespace
}  // namespace mplan
