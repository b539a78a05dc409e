#include "runtime/kernels/attention/sdpa.h"

#include <cudnn_frontend.h>

#include "runtime/kernels/cuda/cudnn_parts.h"
#include "support/error.h"

namespace mplan::gpu {
namespace {

namespace fe = cudnn_frontend;
using Tensor = fe::graph::Tensor_attributes;
using TensorPtr = std::shared_ptr<Tensor>;

enum Uid : uint8_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kStats,
  kDOut,
  kDQ,
  kDK,
  kDV,
  kSeed,
  kOffset,
  kQScale,
  kKScale,
  kVScale,
  kWeightsScale,
  kToWeights,
  kToOut,
  kWeightsAmax,
  kOutAmax
};

void CheckCudnn(cudnnStatus_t status, std::string_view action) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error("cuDNN failed to {}: {}", action, cudnnGetErrorString(status));
}

}  // namespace

class Sdpa::Graph {
 public:
  explicit Graph(const SdpaProblem& problem) : problem_(problem) {
    const auto half = problem.type == Type::kBf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF;
    graph.set_io_data_type(problem.fp8 ? fe::DataType_t::FP8_E4M3 : half)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const TensorPtr q = graph.tensor(Queries(Tensor(), kQ, problem.qk_size, problem.q));
    const TensorPtr k = graph.tensor(Keys(Tensor(), kK, problem.qk_size, problem.k));
    const TensorPtr v = graph.tensor(Keys(Tensor(), kV, problem.v_size, problem.v));
    if (problem.backward) {
      AddBackward(q, k, v);
    } else if (problem.fp8) {
      AddFp8Forward(q, k, v);
    } else {
      AddForward(q, k, v);
    }
  }

  fe::error_t Build(cudnnHandle_t cudnn) {
    fe::error_t status = graph.validate();
    if (status.is_good()) status = graph.build_operation_graph(cudnn);
    if (status.is_good())
      // Its first choice is its fastest, so none is timed.
      status = graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
    if (status.is_good())
      status = graph.deselect_workspace_greater_than(problem_.max_workspace_bytes).check_support();
    if (status.is_good()) status = graph.build_plans();
    return status;
  }

  fe::graph::Graph graph;

 private:
  template <typename Attributes>
  Attributes Causal() {
    Attributes attributes;
    attributes.set_attn_scale(problem_.scale);
    if (problem_.queries == problem_.keys) {
      attributes.set_causal_mask(true);
    } else {
      attributes.set_causal_mask_bottom_right(true);
    }
    if (problem_.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(problem_.window));
    if (problem_.dropout > 0) attributes.set_dropout(problem_.dropout, Scalar(kSeed), Scalar(kOffset));
    return attributes;
  }

  void AddForward(const TensorPtr& q, const TensorPtr& k, const TensorPtr& v) {
    const auto [out, stats] =
        graph.sdpa(q, k, v, Causal<fe::graph::SDPA_attributes>().set_generate_stats(true));
    Queries(out->set_output(true), kOut, problem_.v_size, problem_.out);
    Stats(stats->set_output(true));
  }

  void AddFp8Forward(const TensorPtr& q, const TensorPtr& k, const TensorPtr& v) {
    const auto factor = [this](Uid uid) { return Scalar(uid, fe::DataType_t::FLOAT); };
    const auto [out, stats, weights_amax, out_amax] = graph.sdpa_fp8(
        q, k, v, factor(kQScale), factor(kKScale), factor(kVScale), factor(kWeightsScale), factor(kToWeights),
        factor(kToOut), Causal<fe::graph::SDPA_fp8_attributes>().set_generate_stats(true));
    Queries(out->set_output(true), kOut, problem_.v_size, problem_.out);
    Stats(stats->set_output(true));
    // It insists on finding these, which nothing reads.
    OneElement(weights_amax->set_output(true), kWeightsAmax, fe::DataType_t::FLOAT);
    OneElement(out_amax->set_output(true), kOutAmax, fe::DataType_t::FLOAT);
  }

  void AddBackward(const TensorPtr& q, const TensorPtr& k, const TensorPtr& v) {
    const auto [d_q, d_k, d_v] =
        graph.sdpa_backward(q, k, v, graph.tensor(Queries(Tensor(), kOut, problem_.v_size, problem_.out)),
                            graph.tensor(Queries(Tensor(), kDOut, problem_.v_size, problem_.out)),
                            graph.tensor(Stats(Tensor())), Causal<fe::graph::SDPA_backward_attributes>());
    Queries(d_q->set_output(true), kDQ, problem_.qk_size, problem_.d_q);
    Keys(d_k->set_output(true), kDK, problem_.qk_size, problem_.d_k);
    Keys(d_v->set_output(true), kDV, problem_.v_size, problem_.d_v);
  }

  // These give a tensor its place and shape, and return a copy of it.
  Tensor Heads(auto&& tensor, Uid uid, int64_t heads, int64_t tokens, int64_t size,
               TokenStrides strides) const {
    return tensor.set_uid(uid)
        .set_dim({problem_.batch, heads, tokens, size})
        .set_stride({strides.sequence, size, strides.token, 1});
  }
  Tensor Queries(auto&& tensor, Uid uid, int64_t size, TokenStrides strides) const {
    return Heads(tensor, uid, problem_.heads, problem_.queries, size, strides);
  }
  Tensor Keys(auto&& tensor, Uid uid, int64_t size, TokenStrides strides) const {
    return Heads(tensor, uid, problem_.kv_heads, problem_.keys, size, strides);
  }
  Tensor Stats(auto&& tensor) const {
    return tensor.set_uid(kStats)
        .set_data_type(fe::DataType_t::FLOAT)
        .set_dim({problem_.batch, problem_.heads, problem_.queries, 1})
        .set_stride({problem_.heads * problem_.queries, problem_.queries, 1, 1});
  }

  static Tensor OneElement(auto&& tensor, Uid uid, fe::DataType_t type) {
    return tensor.set_uid(uid)
        .set_data_type(type)
        .set_dim({1, 1, 1, 1})
        .set_stride({1, 1, 1, 1})
        .set_alignment(sizeof(int64_t));
  }

  TensorPtr Scalar(Uid uid, fe::DataType_t type = fe::DataType_t::INT64) {
    return graph.tensor(OneElement(Tensor(), uid, type));
  }

  SdpaProblem problem_;
};

std::shared_ptr<cudnnContext> OpenCudnn() {
  cudnnHandle_t handle = nullptr;
  LoadCudnnParts();
  CheckCudnn(cudnnCreate(&handle), "start");
  return {handle, cudnnDestroy};
}

Sdpa::Sdpa(std::shared_ptr<cudnnContext> cudnn, const SdpaProblem& problem)
    : cudnn_(std::move(cudnn)), graph_(std::make_shared<Graph>(problem)) {
  if (fe::error_t status = graph_->Build(cudnn_.get()); status.is_bad()) {
    const std::string reason = status.get_message();
    refusal_ =
        fmt::format("cuDNN has no attention kernel for this shape ({})", reason.substr(0, reason.find('\n')));
  } else if (WorkspaceBytes() > problem.max_workspace_bytes) {
    refusal_ = fmt::format("cuDNN's attention needs {} bytes of workspace, and the plan leaves it {}",
                           WorkspaceBytes(), problem.max_workspace_bytes);
  }
}

int64_t Sdpa::WorkspaceBytes() const { return graph_->graph.get_workspace_size(); }

void Sdpa::Run(const SdpaPointers& pointers, cudaStream_t stream) const {
  std::unordered_map<int64_t, void*> addresses = {
      {kQ, pointers.q},     {kK, pointers.k},         {kV, pointers.v},
      {kOut, pointers.out}, {kStats, pointers.stats}, {kDOut, pointers.d_out},
      {kDQ, pointers.d_q},  {kDK, pointers.d_k},      {kDV, pointers.d_v}};
  std::erase_if(addresses, [](const auto& entry) { return entry.second == nullptr; });
  if (pointers.seed_and_offset != nullptr) {
    addresses[kSeed] = pointers.seed_and_offset;
    addresses[kOffset] = pointers.seed_and_offset + 1;
  }
  if (Fp8AttentionScales* const scales = pointers.scales) {
    addresses.insert({{kQScale, &scales->of_operands[0]},
                      {kKScale, &scales->of_operands[1]},
                      {kVScale, &scales->of_operands[2]},
                      {kWeightsScale, &scales->of_weights},
                      {kToWeights, &scales->to_weights},
                      {kToOut, &scales->to_out},
                      {kWeightsAmax, &scales->weights_amax},
                      {kOutAmax, &scales->out_amax}});
  }
  CheckCudnn(cudnnSetStream(cudnn_.get(), stream), "take a stream");
  if (fe::error_t status = graph_->graph.execute(cudnn_.get(), addresses, pointers.workspace);
      status.is_bad()) {
    throw Error("cuDNN failed to run attention: {}", status.get_message());
  }
}

}  // namespace mplan::gpu
