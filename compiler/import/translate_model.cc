#include <fmt/core.h>

#include "compiler/config/text.h"
#include "compiler/import/translate.h"

namespace mplan::importer {
namespace {

// Copies a flag that counts only in some models.
void Copy(const Translation& run, std::string_view flag, const std::string& key) {
  if (const GivenFlag* given = run.flags.Find(flag))
    run.draft.Parse(key, given->values[0], run.Because(flag));
}

void TranslateAttention(const Translation& run) {
  Draft& draft = run.draft;
  if (run.flags.Has("group-query-attention")) {
    draft.Parse("model.kv_heads", "1", run.Because("group-query-attention", kMegatronsDefault));
    Copy(run, "num-query-groups", "model.kv_heads");
  } else if (run.flags.Has("num-query-groups") && !run.launch.is_from_log &&
             ParseNumber(run.flags.Find("num-query-groups")->values[0]) != draft.Integer("model.heads")) {
    run.Warn("num-query-groups", "ignored-flag",
             "Megatron-LM ignores `--num-query-groups` without `--group-query-attention`",
             {"if you meant it, set `model.kv_heads`"});
  }
  if (const auto type = run.Text("attention-head-type", "model.kv_heads"); type == "multiquery") {
    draft.Parse("model.kv_heads", "1", run.Because("attention-head-type"));
  } else if (type) {
    run.flags.Refuse(*run.flags.Find("attention-head-type"), "another form of attention");
  }
  if (draft.Is("model.kv_heads", draft.Integer("model.heads"))) draft.Erase("model.kv_heads");
  if (draft.Integer("model.head_size", 0) * draft.Integer("model.heads") == draft.Integer("model.hidden"))
    draft.Erase("model.head_size");
  if (draft.Is("model.bias", true)) draft.Erase("model.qkv_bias");
}

void TranslatePositions(const Translation& run) {
  const std::optional<std::string> type = run.Text("position-embedding-type", "model.position");
  // BigScience's fork calls them "rotary" and "absolute".
  const bool is_rope = run.flags.Has("use-rotary-position-embeddings") ||
                       (type && (Folded(*type) == "rope" || Folded(*type) == "rotary"));
  if (!is_rope && type && Folded(*type) != "absolute") {
    run.flags.Refuse(*run.flags.Find("position-embedding-type"),
                     "positions other than `rope` or `learned_absolute`");
  } else if (!is_rope && run.flags.Has("no-position-embedding")) {
    run.flags.Refuse(*run.flags.Find("no-position-embedding"), "a model without positions");
  }
  run.draft.Parse("model.position", is_rope ? "rope" : "learned",
                  run.Because("position-embedding-type", is_rope ? "" : kMegatronsDefault));
  if (run.draft.Is("model.position", "learned")) Copy(run, "max-position-embeddings", "model.max_positions");
  if (!run.flags.Has("use-rope-scaling")) {
    if (run.flags.Has("rope-scaling-factor") && !run.launch.is_from_log)
      run.Warn("rope-scaling-factor", "ignored-flag",
               "Megatron-LM ignores `--rope-scaling-factor` without `--use-rope-scaling`",
               {"if you meant it, set `model.rope_scaling.factor`"});
    return;
  }
  run.draft.Parse("model.rope_scaling.factor", "8", run.Because("use-rope-scaling", kMegatronsDefault));
  Copy(run, "rope-scaling-factor", "model.rope_scaling.factor");
}

void TranslateFeedForward(const Translation& run) {
  Draft& draft = run.draft;
  if (run.flags.Has("swiglu")) {
    draft.Parse("model.activation", "swiglu", run.Because("swiglu"));
  } else if (!run.flags.Has("openai-gelu") && !run.flags.Has("use-te-activation-func") &&
             (run.flags.Has("no-bias-gelu-fusion") || run.flags.Has("disable-bias-linear"))) {
    draft.Parse("model.activation", "gelu",
                run.Because("", "Megatron's GELU is exact where it is not fused"));
  } else {
    draft.Parse("model.activation", "gelu_tanh", run.Because("", "Megatron's fused GELU"));
  }
  const bool is_gated = draft.Is("model.activation", "swiglu");
  draft.Set("model.ffn_hidden", DefaultFeedForward(draft.Integer("model.hidden"), is_gated),
            run.Because("", is_gated ? "Megatron's default: 8/3 x hidden, rounded down to 64"
                                     : "Megatron's default: 4 x hidden"));
  Copy(run, "ffn-hidden-size", "model.ffn_hidden");
  Copy(run, "moe-ffn-hidden-size", "model.ffn_hidden");
}

void TranslateFastMoe(const Translation& run) {
  Draft& draft = run.draft;
  const GivenFlag& flag = *run.flags.Find("fmoefy");
  if (draft.Integer("parallel.tensor") > 1)
    run.flags.Refuse(flag, "FastMoE's own way to split experts over tensor ranks");
  draft.Parse("model.moe.experts_per_rank", run.flags.Find("num-experts")->values[0],
              run.Because("num-experts", "FastMoE counts them on each GPU"));
  draft.Set("model.ffn_hidden", 4 * draft.Integer("model.hidden") / draft.Integer("model.moe.top_k"),
            run.Because("fmoefy", "FastMoE's experts: 4 x hidden / top_k"));
  // FastMoE's Megatron-LM has no distributed optimizer, so the flag's absence is no choice against it.
  if (draft.Is("parallel.distributed_optimizer", false)) draft.Erase("parallel.distributed_optimizer");
  const Reason fastmoe = run.Because("fmoefy", "As in FastMoE");
  draft.Parse("model.activation", "gelu", fastmoe);
  draft.Parse("model.moe.router_bias", "true", fastmoe);
  draft.Parse("model.moe.router_init", "uniform", fastmoe);
}

void TranslateExperts(const Translation& run) {
  if (!run.flags.Has("num-experts")) {
    if (run.flags.Has("fmoefy"))
      run.session.report.Fail(run.Because("fmoefy").place, "missing-flag",
                              "`--fmoefy` needs `--num-experts`");
    return;
  }
  if (run.flags.Has("fmoefy")) {
    TranslateFastMoe(run);
    return;
  }
  if (run.flags.Has("deepspeed")) run.flags.Refuse(*run.flags.Find("deepspeed"), "DeepSpeed's experts");
  Draft& draft = run.draft;
  Copy(run, "num-experts", "model.moe.experts");
  if (draft.Is("model.bias", true))
    draft.Parse("model.moe.router_bias", "true", run.Because("", "Megatron's, with linear biases"));

  const auto layers = static_cast<double>(draft.Integer("model.layers"));
  const auto scale = [&](std::string_view flag, const std::string& key, double factor, std::string_view how) {
    if (const std::optional<double> weight = run.Number(flag, key))
      draft.Parse(key, fmt::format("{:.15g}", *weight * factor),
                  run.Because(flag, fmt::format("Megatron's {} x {}", *weight, how)));
  };
  for (const std::string_view name : {"moe-router-load-balancing-type", "moe-aux-loss-coeff"}) {
    if (const GivenFlag* list = run.flags.Find(name); list != nullptr && list->values.size() > 1) {
      run.flags.Refuse(*list, "several balancing losses");
      return;
    }
  }
  const std::optional<std::string> type =
      run.Text("moe-router-load-balancing-type", "model.moe.balance_loss");
  if (!type || *type == "seq_aux_loss") {
    scale("moe-aux-loss-coeff", "model.moe.balance_loss",
          layers / static_cast<double>(draft.Integer("model.moe.top_k")), "layers / top_k");
    if (!type && run.flags.Has("moe-aux-loss-coeff") && draft.Integer("train.micro_batch") > 1)
      run.Warn("moe-aux-loss-coeff", "stricter-balance",
               "the experts are balanced within each sequence here, as with `seq_aux_loss`; Megatron-LM's "
               "`aux_loss` pools a micro-batch");
  } else if (Folded(*type) != "none") {
    run.flags.Refuse(*run.flags.Find("moe-router-load-balancing-type"),
                     "balancing other than `aux_loss`, `seq_aux_loss` or `none`");
  }
  scale("moe-z-loss-coeff", "model.moe.z_loss", layers, "layers");
}

}  // namespace

int64_t DefaultFeedForward(int64_t hidden, bool is_gated) {
  return is_gated ? 8 * hidden / 3 / 64 * 64 : 4 * hidden;
}

void TranslateModel(const Translation& run) {
  TranslateAttention(run);
  TranslatePositions(run);
  TranslateFeedForward(run);
  TranslateExperts(run);
}

}  // namespace mplan::importer
