#pragma once

#include <cmath>

#include "runtime/kernels/update/kernels.h"

namespace mplan::gpu {

struct Betas {
  float keep_exp_avg, take_exp_avg, keep_exp_avg_sq, take_exp_avg_sq;
  float log_beta1, log_beta2;
};

inline Betas BetasOf(const AdamWArgs& args) {
  return {static_cast<float>(args.beta1),           static_cast<float>(1 - args.beta1),
          static_cast<float>(args.beta2),           static_cast<float>(1 - args.beta2),
          static_cast<float>(std::log(args.beta1)), static_cast<float>(std::log(args.beta2))};
}

// 1 - beta^updates, without the cancellation.
__device__ inline float Warmth(float log_beta, const StepState& state) {
  return -expm1f(static_cast<float>(state.updates) * log_beta);
}

// One step's rule, for one element at a time.
struct Adam {
  Betas betas;
  float multiplier, exp_avg_sq_correction, epsilon, shrink, step;

  __device__ Adam(const AdamWArgs& args, const Betas& given, const StepState& state)
      : betas(given),
        multiplier(state.gradient_multiplier),
        exp_avg_sq_correction(1 / Warmth(given.log_beta2, state)),
        epsilon(args.epsilon),
        shrink(static_cast<float>(1 - state.learning_rate * args.lr_factor * args.weight_decay)),
        step(static_cast<float>(state.learning_rate * args.lr_factor) / Warmth(given.log_beta1, state)) {}

  __device__ void Update(float gradient, float& weight, float& exp_avg, float& exp_avg_sq) const {
    const float g = gradient * multiplier;
    exp_avg = fmaf(betas.keep_exp_avg, exp_avg, betas.take_exp_avg * g);
    exp_avg_sq = fmaf(betas.keep_exp_avg_sq, exp_avg_sq, betas.take_exp_avg_sq * g * g);
    weight = fmaf(weight, shrink, -(step * exp_avg / (sqrtf(exp_avg_sq * exp_avg_sq_correction) + epsilon)));
  }
};

}  // namespace mplan::gpu
