// The keys of [optimizer], but for the rate's schedule.
#include "compiler/config/keys.h"
#include "compiler/config/parameter_rules.h"

namespace mplan {
namespace {

constexpr double kMaxLossScale = 1e30;  // Gradients are scaled in fp32.

constexpr std::string_view kPattern =
    R"(a pattern of parameters' names, such as "layers.[0-3,10].*", with no `=`)";

}  // namespace

void KeyTable::DeclareAdam() {
  OptimizerSpec& adam = spec_.optimizer;
  Add("optimizer.kind", adam.kind,
      "What updates the hidden matrices and the experts. The rest always takes AdamW.")
      .OneOf("adamw|adam muon")
      .Default("adamw")
      .KnownAs("optim optimizer_type");
  Add("optimizer.beta1", adam.beta1, "AdamW's decay of the gradient's mean, `exp_avg`.")
      .Default(0.9)
      .BelowOne()
      .KnownAs("adam_beta1 betas");
  Add("optimizer.beta2", adam.beta2, "AdamW's decay of the squared gradient's mean, `exp_avg_sq`.")
      .Default(0.999)
      .BelowOne()
      .KnownAs("adam_beta2");
  Add("optimizer.epsilon", adam.epsilon, "Added to AdamW's denominator.")
      .Default(1e-8)
      .Between(1e-30, 1)
      .KnownAs("adam_eps adam_epsilon eps");
  Add("optimizer.weight_decay", adam.weight_decay, "Decoupled weight decay. Biases and norms have none.")
      .Default(0.01)
      .Between(0, 1000)
      .KnownAs("wd");
  Add("optimizer.clip", adam.clip, "The largest norm of the whole gradient. 0 turns clipping off.")
      .Default(1.0)
      .Between(0, 1e30)
      .KnownAs("clip_grad grad_clip max_grad_norm clip_grad_norm gradient_clipping");
  Add("optimizer.qk_clip", adam.qk_clip,
      "QK-clip: after each update, shrink the queries and keys of a head whose largest attention score was "
      "above "
      "this. Kimi-K2 takes 100, and 0 turns it off.")
      .Default(0.0)
      .Between(0, 1e30)
      .KnownAs("qk_clip_threshold muon_clip");
  Add("optimizer.skip_sigmas", adam.skip_sigmas,
      "Skip a step whose gradient norm is this many standard deviations above the recent steps'. 6 is usual.")
      .IfUnset("none is skipped")
      .Between(2, 1000)
      .KnownAs("sigma_factor grad_norm_skip_threshold");

  const Condition bf16{"bf16 or fp8", {"train.precision"}, [&precision = spec_.train.precision] {
                         return precision == Precision::kBf16 || precision == Precision::kFp8;
                       }};
  Add("optimizer.state_precision", adam.state_precision,
      "How AdamW's two moments and Muon's momentum are kept.")
      .OneOf("fp32|float32 bf16|bfloat16")
      .Default("fp32")
      .Needs(bf16, "fp32")
      .KnownAs("exp_avg_dtype exp_avg_sq_dtype");
  Add("optimizer.gradient_precision", adam.gradient_precision,
      "How the dense linear layers' gradients are summed and reduced.")
      .OneOf("fp32|float32 bf16|bfloat16")
      .Default("fp32")
      .Needs(bf16, "fp32")
      .KnownAs("main_grads_dtype grad_reduce_in_bf16");
  Add("optimizer.master_weights", adam.master_weights,
      "Keep the weights to the precision of fp32, for the updates.")
      .Default(true)
      .Needs(bf16, true)
      .KnownAs("main_params_dtype");
  Add("optimizer.offload", adam.offload, "Keep the master weights and the optimizer's state in host memory.")
      .Changes(Effect::kNone)
      .Default(false)
      .KnownAs("optimizer_cpu_offload cpu_offload offload_optimizer");
}

void KeyTable::DeclareGroups() {
  OptimizerSpec& groups = spec_.optimizer;
  constexpr std::string_view kRule =
      R"(PATTERN=NUMBER, such as "layers.[0-3,10].*=0.5", with a number from 0 to 1000)";
  Add("optimizer.lr_factors", groups.lr_factors,
      "Factors on the rate of the parameters whose names match, as in \"embedding.*=0.1\". The last match "
      "counts.")
      .Matching(IsParameterRule, kRule)
      .KnownAs("lr_mult decoupled_lr param_groups");
  Add("optimizer.weight_decays", groups.weight_decays,
      "Likewise their weight decay, as in \"*norm.weight=0.1\".")
      .Matching(IsParameterRule, kRule)
      .KnownAs("wd_mult no_decay");
  Add("optimizer.frozen", groups.frozen,
      "Patterns of the parameters that are not trained, and have no gradient and no state.")
      .Matching(IsPattern, kPattern)
      .KnownAs("freeze requires_grad");
}

void KeyTable::DeclareMuon() {
  MuonSpec& muon = spec_.optimizer.muon;
  const Condition chosen{"`optimizer.kind = \"muon\"`", {"optimizer.kind"}, [this] {
                           return spec_.optimizer.kind == OptimizerKind::kMuon;
                         }};
  Add("optimizer.muon.momentum", muon.momentum, "The decay of the gradient's mean.")
      .Default(0.95)
      .BelowOne()
      .Needs(chosen)
      .KnownAs("muon_momentum");
  Add("optimizer.muon.nesterov", muon.nesterov, "Use Nesterov's momentum.")
      .Default(true)
      .Needs(chosen)
      .KnownAs("muon_nesterov muon_use_nesterov");
  Add("optimizer.muon.coefficients", muon.coefficients,
      "Those of the Newton-Schulz iteration, by Megatron-LM's names. `simple` is PyTorch's.")
      .OneOf("simple quintic deepseekv4")
      .Default("simple")
      .Needs(chosen)
      .KnownAs("muon_coefficient_type ns_coefficients");
  Add("optimizer.muon.iterations", muon.iterations, "Its steps. They go round the coefficients.")
      .DefaultFrom({"optimizer.muon.coefficients"}, "5, or 10 for `deepseekv4`",
                   [&muon] { return int64_t{muon.coefficients == MuonCoefficients::kDeepSeekV4 ? 10 : 5}; })
      .Between(1, 100)
      .Needs(chosen)
      .KnownAs("ns_steps muon_num_ns_steps");
  Add("optimizer.muon.scale", muon.scale,
      "The factor on the update of m outputs by n inputs. In turn: 0.2 sqrt(max(m, n)), sqrt(max(1, m / n)), "
      "sqrt(max(m, n)), sqrt(m / n).")
      .OneOf("match-rms-adamw|moonlight original|shape-scaling spectral unit-rms-norm")
      .Default("match-rms-adamw")
      .Needs(chosen)
      .KnownAs("adjust_lr_fn muon_scale_mode");
  Add("optimizer.muon.scale_factor", muon.scale_factor,
      "One more factor on the update, and none on the decay.")
      .Default(1.0)
      .Positive(1e6)
      .Needs(chosen)
      .KnownAs("muon_extra_scale_factor");
  Add("optimizer.muon.split_qkv", muon.split_qkv,
      "Treat the query, key and value matrices as three, not as one.")
      .Default(true)
      .Needs(chosen)
      .KnownAs("muon_split_qkv");
  Add("optimizer.muon.split_gate_up", muon.split_gate_up,
      "Treat an MLP's gate and up matrices as two. Megatron-LM treats them as one.")
      .Default(true)
      .Needs(chosen);
  Add("optimizer.muon.exclude", muon.exclude,
      "Patterns of further matrices that take AdamW, such as \"*.router.*\".")
      .Matching(IsPattern, kPattern)
      .Needs(chosen);
}

void KeyTable::DeclareLossScale() {
  LossScaleSpec& scale = spec_.optimizer.loss_scale;
  const Condition fp16{
      "fp16", {"train.precision"}, [this] { return spec_.train.precision == Precision::kFp16; }};
  const auto dynamic = [&fp16](Key& key) -> Key& {
    return key.InGroup("loss scale", /*combines=*/true).Needs(fp16);
  };
  dynamic(Add("optimizer.loss_scale.initial", scale.initial, "The first step's scale."))
      .Default(4294967296.0)
      .Positive(kMaxLossScale)
      .KnownAs("initial_loss_scale init_scale");
  dynamic(Add("optimizer.loss_scale.minimum", scale.minimum, "Overflows never lower the scale below this."))
      .Default(1.0)
      .Positive(kMaxLossScale)
      .KnownAs("min_loss_scale");
  dynamic(
      Add("optimizer.loss_scale.window", scale.window, "Steps without an overflow that double the scale."))
      .Default(1000)
      .Between(1, 1e9)
      .KnownAs("loss_scale_window growth_interval");
  dynamic(Add("optimizer.loss_scale.hysteresis", scale.hysteresis,
              "Overflows that it takes to start halving the scale."))
      .Default(2)
      .Between(1, 1e6);
  Add("optimizer.loss_scale.fixed", scale.fixed, "A scale that never changes.")
      .InGroup("loss scale")
      .Positive(kMaxLossScale)
      .Needs(fp16);
}

}  // namespace mplan
