#include "runtime/kernels/capture/cases.h"

#include <algorithm>

#include "runtime/selftest/kernels/table.h"

namespace mplan {

pb::SumRouter& AddSumRouter(Case& c, Grouping size, pb::SumRouter::Term term, bool bias) {
  const int64_t experts = size.router.experts;
  pb::SumRouter& op = *c.AddOp().mutable_sum_router();
  op.set_logits(c.Normal(pb::F32, {size.router.tokens(), experts}, 1, 2));
  if (bias) op.set_bias(c.Normal({1, experts}));
  op.set_out(c.Poisoned(pb::F32, {size.groups, term == pb::SumRouter::ENTROPY ? 1 : experts}));
  op.set_term(term);
  return op;
}

void AddCountChoices(Case& c, Grouping size) {
  const auto [router, groups] = size;
  pb::SortByExpert& assignment = AddSortByExpert(c, router);
  assignment.set_capacity(std::max<int64_t>(router.seq_length * router.top_k / router.experts, 1));
  pb::CountChoices& op = *c.AddOp().mutable_count_choices();
  op.set_choices(assignment.choices());
  op.set_global_positions(assignment.global_positions());
  op.set_rows(assignment.rows());
  op.set_chosen(c.Poisoned(pb::I32, {groups, router.experts}));
  op.set_kept(c.Poisoned(pb::I32, {groups, router.experts}));
}

pb::TopLogits& AddTopLogits(Case& c, Shape logits, int64_t count, int64_t vocab) {
  pb::TopLogits& op = *c.AddOp().mutable_top_logits();
  op.set_logits(c.Normal(logits));
  op.set_values(c.Poisoned({logits.rows, count}));
  op.set_columns(c.Poisoned(pb::I32, {logits.rows, count}));
  op.set_vocab(vocab);
  op.set_vocab_axis(pb::TENSOR);
  return op;
}

namespace {

void Taps(Case& c) {
  constexpr RouterSize kRouter{2, 700, 16, 2};
  c.Join(pb::TENSOR, 1, 2);
  AddCountChoices(c, {kRouter, 2});
  for (const auto term : {pb::SumRouter::PROBABILITIES, pb::SumRouter::ENTROPY}) {
    AddSumRouter(c, {kRouter, 50}, term, /*bias=*/true);
    AddSumRouter(c, {kRouter, 50}, term, /*bias=*/false).set_sigmoid(true);
  }
  AddTopLogits(c, kRows, 16, 1500);
}

}  // namespace

Checks CaptureChecks() {
  return {
      {"taps", kAllTypes, Taps},
  };
}

}  // namespace mplan
