// Choosing each token's experts, and weighing their outputs. A warp takes one token.
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/movement/kernels.h"
#include "runtime/kernels/routing/kernels.h"
#include "runtime/kernels/routing/scores.cuh"

namespace mplan::gpu {
namespace {

static_assert(kMaxRouterGroups <= kWarp);

// What a token's experts are ordered by.
__device__ float Ranking(const TopKArgs& args, int64_t token, int expert) {
  const float score = Score(args.logits, args.bias, token, expert);
  if (args.balancing_bias != nullptr) return ExactSigmoid(score) + args.balancing_bias[expert];
  return args.groups > 0 ? ExactSigmoid(score) : score;
}

// A bit for each group that the token may choose from. A lane judges one group.
__device__ uint32_t TopGroups(const TopKArgs& args, int64_t token, int group_size) {
  float best = -INFINITY, second = -INFINITY;
  for (int i = 0; i < group_size && Lane() < args.groups; ++i) {
    const float ranking = Ranking(args, token, Lane() * group_size + i);
    if (ranking > second) {
      second = fminf(best, ranking);
      best = fmaxf(best, ranking);
    }
  }
  const uint64_t merit = Merit(best + second, Lane());
  int better = 0;
  for (int group = 0; group < args.groups; ++group) better += FromLane(merit, group) > merit;
  return __ballot_sync(~0U, better < args.top_groups);
}

__global__ void TopKKernel(TopKArgs args) {
  AwaitEarlierKernels();
  const Choices& choices = args.choices;
  const int64_t token = WarpIndex();
  if (token >= choices.tokens) return;
  const int64_t global_position = choices.global_positions[token];
  const int group_size = args.groups > 0 ? static_cast<int>(args.logits.cols) / args.groups : 0;
  const uint32_t open_groups = args.groups > 0 ? TopGroups(args, token, group_size) : 0;
  uint64_t taken = ~uint64_t{0};
  uint32_t chosen = 0;
  for (int choice = 0; choice < choices.top_k; ++choice) {
    uint64_t best = 0;
    for (int expert = Lane(); expert < args.logits.cols; expert += kWarp) {
      const bool open = args.groups == 0 || (open_groups >> expert / group_size & 1) != 0;
      const uint64_t merit = Merit(open ? Ranking(args, token, expert) : -INFINITY, expert);
      if (merit < taken && merit > best) best = merit;
    }
    taken = WarpMax(best);
    if (Lane() == choice) chosen = ~static_cast<uint32_t>(taken);
  }
  if (Lane() < choices.top_k)
    choices.experts[global_position % choices.batch_tokens * choices.top_k + Lane()] = chosen;
}

// One block counts all choices. Sums of integers are the same in any order.
__global__ void __launch_bounds__(kMaxThreads) ExcessLoadKernel(ExcessLoadArgs args) {
  __shared__ int counts[kMaxSortedExperts];
  AwaitEarlierKernels();
  const Choices& choices = args.choices;
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
  for (int token = threadIdx.x; token < choices.tokens; token += blockDim.x) {
    const int32_t* chosen =
        choices.experts + choices.global_positions[token] % choices.batch_tokens * choices.top_k;
#pragma unroll 4
    for (int choice = 0; choice < choices.top_k; ++choice) atomicAdd(counts + chosen[choice], 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
    const int64_t excess = int64_t{counts[expert]} * args.experts - int64_t{choices.tokens} * choices.top_k;
    args.out[expert] = (args.accumulate ? args.out[expert] : 0.0F) + static_cast<float>(excess);
  }
}

// One token's probabilities, and the choice that has this lane's number.
class TokenGate : public TokenScores {
 public:
  __device__ TokenGate(const Routing& routing, int64_t token)
      : TokenScores(routing.logits, routing.bias, token, routing.sigmoid), routing_(routing) {
    const Choices& choices = routing.choices;
    const int token_index = choices.global_positions[token] % choices.batch_tokens;
    tokens_per_expert_ = routing.tokens_per_expert + token_index / choices.seq_length * routing.logits.cols;
    if (Lane() < choices.top_k) expert = choices.experts[int64_t{token_index} * choices.top_k + Lane()];
    balance = Sum([this](int other) { return Probability(other) * Crowding(other); });

    if (expert >= 0)
      weight = routing.softmax_first && !routing.sigmoid ? Probability(expert) : Affinity(expert);
    if (!routing.softmax_first) weight /= WarpSum(weight) + Guard();
  }

  // The balancing loss of a token that is certain of this expert.
  __device__ float Crowding(int other) const {
    return tokens_per_expert_[other] *
           (static_cast<float>(routing_.logits.cols) / routing_.choices.seq_length);
  }

  int expert = -1;
  float weight = 0;  // Before its scale.
  float balance;

 private:
  const Routing& routing_;
  const int32_t* tokens_per_expert_;
};

__global__ void GateKernel(GateArgs args) {
  AwaitEarlierKernels();
  const int64_t token = WarpIndex();
  if (token >= args.routing.choices.tokens) return;
  const TokenGate gate(args.routing, token);
  if (gate.expert >= 0)
    args.weights[token * args.routing.choices.top_k + Lane()] = gate.weight * args.routing.scale;
  if (args.losses != nullptr && Lane() < 2)
    args.losses[2 * token + Lane()] = Lane() == 0 ? gate.balance : gate.LogSumExp() * gate.LogSumExp();
}

template <typename T>
__global__ void GateBackwardKernel(GateBackwardArgs args) {
  AwaitEarlierKernels();
  const Choices& choices = args.routing.choices;
  const int64_t token = WarpIndex();
  if (token >= choices.tokens) return;
  const Routing& routing = args.routing;
  const float d_weight =
      Lane() < choices.top_k ? args.d_weights[token * choices.top_k + Lane()] * routing.scale : 0.0F;
  const float multiplier = LossMultiplier(*args.state, choices.seq_length);
  const TokenGate gate(args.routing, token);

  // These are gradients of the affinities' logarithms. A normalisation takes this mean from all that it
  // covers.
  const float mean = WarpSum(gate.weight * d_weight);
  const float d_chosen = gate.weight * (routing.softmax_first ? d_weight : d_weight - mean);
  const float d_all = routing.softmax_first && !routing.sigmoid ? -mean : 0.0F;
  const float d_z = multiplier * args.z_weight * 2 * gate.LogSumExp();
  for (int first = 0; first < args.d_logits.cols; first += kWarp) {
    const int expert = first + Lane();
    float sum = 0;
    for (int choice = 0; choice < choices.top_k; ++choice) {
      const float part = FromLane(d_chosen, choice);
      if (FromLane(gate.expert, choice) == expert) sum += part;
    }
    if (expert < args.d_logits.cols) {
      const float d_balance = multiplier * args.balance_weight * (gate.Crowding(expert) - gate.balance);
      sum += gate.Probability(expert) * (d_all + d_balance);
      if (routing.sigmoid) sum *= ExactSigmoid(-gate.Of(expert));
      *args.d_logits.At<T>(token, expert) = static_cast<T>(sum + gate.Softmax(expert) * d_z);
    }
  }
}

}  // namespace

void Launch(const TopKArgs& args, cudaStream_t stream) {
  const Choices& choices = args.choices;
  if (choices.tokens < choices.batch_tokens)
    Launch(ZeroArgs{choices.experts, int64_t{4} * choices.batch_tokens * choices.top_k}, stream);
  Run(TopKKernel, WarpGrid(choices.tokens), stream, args);
}

void Launch(const ExcessLoadArgs& args, cudaStream_t stream) {
  Run(ExcessLoadKernel, {dim3(1), dim3(kMaxThreads)}, stream, args);
}

void Launch(const GateArgs& args, cudaStream_t stream) {
  Run(GateKernel, WarpGrid(args.routing.choices.tokens), stream, args);
}

void Launch(const GateBackwardArgs& args, cudaStream_t stream) {
  WithType(args.d_logits.type, [&]<typename T>() {
    Run(GateBackwardKernel<T>, WarpGrid(args.routing.choices.tokens), stream, args);
  });
}

}  // namespace mplan::gpu
