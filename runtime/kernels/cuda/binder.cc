#include "runtime/kernels/cuda/binder.h"

#include <algorithm>
#include <vector>

#include "runtime/kernels/cuda/documents.h"
#include "runtime/kernels/cuda/expert_binder.h"
#include "runtime/kernels/cuda/fp8_binder.h"
#include "runtime/kernels/cuda/head_norm_binder.h"
#include "runtime/kernels/cuda/operands.h"
#include "runtime/kernels/cuda/tap_binder.h"
#include "runtime/kernels/cuda/twin.h"
#include "runtime/kernels/update_rule.h"
#include "schema/products.h"
#include "schema/segments.h"
#include "schema/visit.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

static_assert(static_cast<int>(Nonlinearity::kGeluTanh) == pb::Nonlinearity_MAX);

void RequireNormWidth(int64_t cols) {
  if (cols > kMaxNormCols)
    throw NoFastKernel("the fused norms take at most {} columns, not {}", kMaxNormCols, cols);
}

}  // namespace

class Binder::Visitor : public ExpertBinder {
 public:
  Visitor(Binder& binder, const Binding& binding) : ExpertBinder(binding), binder_(binder) {}

  Kernel operator()(const pb::FetchBatch& /*op*/) const { throw NotComputing(); }
  Kernel operator()(const pb::Collective& /*op*/) const { throw NotComputing(); }
  Kernel operator()(const pb::Transfer& /*op*/) const { throw NotComputing(); }
  Kernel operator()(const pb::ExchangeRows& /*op*/) const { throw NotComputing(); }
  Kernel operator()(const pb::Deliver& /*op*/) const { throw NotComputing(); }

  Kernel operator()(const pb::SumRouter& op) const { return TapBinder(binding_).Bind(op); }
  Kernel operator()(const pb::CountChoices& op) const { return TapBinder(binding_).Bind(op); }
  Kernel operator()(const pb::TopLogits& op) const { return TapBinder(binding_).Bind(op); }

  using ExpertBinder::operator();

  Kernel operator()(const pb::Gemm& op) const { return binder_.gemms_.Bind(op, binding_); }
  Kernel operator()(const pb::SwigluGemm& op) const { return BindFused(op); }
  Kernel operator()(const pb::SwigluGemmBackward& op) const { return BindFused(op); }
  Kernel operator()(const pb::Attention& op) const { return binder_.attentions_.Bind(op, binding_); }
  Kernel operator()(const pb::AttentionBackward& op) const { return binder_.attentions_.Bind(op, binding_); }

  Kernel operator()(const pb::Quantize& op) const { return Fp8Binder(binding_).Bind(op); }
  Kernel operator()(const pb::Transpose& op) const { return Fp8Binder(binding_).Bind(op); }
  Kernel operator()(const pb::UpdateScales& op) const { return Fp8Binder(binding_).Bind(op); }

  Kernel operator()(const pb::Fill& op) const {
    return Launcher(FillArgs{.out = Floats(op.out()),
                             .count = binding_[op.out()].elements(),
                             .values = Upload(op.values()),
                             .period = op.values_size()});
  }

  Kernel operator()(const pb::SplitBatch& op) const {
    return Launcher(SplitBatchArgs{.samples = Ints(op.samples()),
                                   .sample_ids = Longs(op.sample_ids()),
                                   .tokens = Ints(op.tokens()),
                                   .labels = Ints(op.labels()),
                                   .positions = Ints(op.positions()),
                                   .token_ids = Longs(op.token_ids()),
                                   .rows = binding_[op.tokens()].elements(),
                                   .seq_length = binding_[op.samples()].cols - 1,
                                   .member = rank_.Coordinate(op.context_axis()),
                                   .members = rank_.GroupSize(op.context_axis())});
  }

  Kernel operator()(const pb::FindDocuments& op) const {
    return Launcher(FindDocumentsArgs{.samples = Ints(op.samples()),
                                      .positions = Ints(op.positions()),
                                      .ends = Floats(op.ends()),
                                      .batch = binding_[op.samples()].rows,
                                      .seq_length = static_cast<int>(binding_[op.samples()].cols - 1),
                                      .end_token = static_cast<int32_t>(op.end_token()),
                                      .member = rank_.Coordinate(op.context_axis()),
                                      .members = rank_.GroupSize(op.context_axis())});
  }

  Kernel operator()(const pb::Embed& op) const {
    const Matrix table = Rows(op.table());
    return Launcher(EmbedArgs{.ids = Ints(op.ids()),
                              .table = table,
                              .addend = Like(op.table(), op.addend()),
                              .out = Like(op.table(), op.out()),
                              .first_id = rank_.Coordinate(op.vocab_axis()) * table.rows});
  }

  Kernel operator()(const pb::EmbedBackward& op) const {
    const Matrix d_out = Rows(op.d_out());
    const Matrix d_table = ToMatrix(Typed(op.d_table(), pb::F32));
    const int64_t bytes = EmbedBackwardWorkspaceBytes(d_out.rows);
    return Launcher(EmbedBackwardArgs{.ids = Ints(op.ids()),
                                      .d_out = d_out,
                                      .d_table = d_table,
                                      .workspace = Workspace<std::byte>(op.workspace(), bytes),
                                      .workspace_bytes = bytes,
                                      .first_id = rank_.Coordinate(op.vocab_axis()) * d_table.rows,
                                      .pad_token = op.has_pad_token() ? int64_t{op.pad_token()} : -1,
                                      .accumulate = binding_.accumulate});
  }

  Kernel operator()(const pb::Add& op) const { return Launcher(Addition(op, op.out())); }

  Kernel operator()(const pb::Norm& op) const {
    RequireNormWidth(binding_[op.x()].cols);
    const bool casts = op.unit() != kNoTensor;
    const NormArgs args{.add = Addition(op, op.sum()),
                        .gain = Like(op.x(), op.gain()),
                        .shift = Like(op.x(), op.shift()),
                        .out = Like(op.x(), casts ? kNoTensor : op.out()),
                        .stats = Floats(op.stats()),
                        .centred = op.centred(),
                        .epsilon = op.epsilon()};
    return casts ? Fp8Binder(binding_).Bind(op, args) : Launcher(args);
  }

  Kernel operator()(const pb::NormBackward& op) const {
    const Matrix x = Rows(op.x());
    RequireNormWidth(x.cols);
    return Launcher(NormBackwardArgs{
        .d_out = Like(op.x(), op.d_out()),
        .x = x,
        .gain = Like(op.x(), op.gain()),
        .addend = Like(op.x(), op.addend()),
        .d_x = Like(op.x(), op.d_x()),
        .stats = Floats(op.stats()),
        .d_gain = Floats(op.d_gain()),
        .d_shift = Floats(op.d_shift()),
        .workspace = Workspace<float>(op.workspace(), NormBackwardWorkspaceBytes(x.rows, x.cols)),
        .centred = op.centred(),
        .accumulate = binding_.accumulate});
  }

  Kernel operator()(const pb::HeadNorm& op) const { return HeadNormBinder(binding_).Bind(op); }
  Kernel operator()(const pb::HeadNormBackward& op) const { return HeadNormBinder(binding_).Bind(op); }

  Kernel operator()(const pb::RopeTable& op) const {
    return Launcher(
        RopeTableArgs{.out = ToMatrix(Typed(op.out(), pb::F32)), .frequencies = Upload(op.frequencies())});
  }

  Kernel operator()(const pb::Rope& op) const {
    const int64_t head_size = op.head_size() > 0 ? op.head_size() : binding_[op.table()].cols;
    RopeArgs args{.x = Rows(op.x()),
                  .table = ToMatrix(Typed(op.table(), pb::F32)),
                  .positions = Ints(op.positions()),
                  .heads = static_cast<int>(op.heads()),
                  .inverse = op.inverse(),
                  .head_size = static_cast<int>(head_size)};
    if (op.unit() != kNoTensor) return Fp8Binder(binding_).Bind(op, args);
    args.out = Like(op.x(), op.out());
    return Launcher(args);
  }

  Kernel operator()(const pb::Activation& op) const {
    if (op.unit() != kNoTensor) return Fp8Binder(binding_).Bind(op);
    return Launcher(ActivationArgs{.x = Rows(op.x()),
                                   .out = Like(op.x(), op.out()),
                                   .function = static_cast<Nonlinearity>(op.function()),
                                   .used_rows = Ints(op.used_rows())});
  }

  Kernel operator()(const pb::ActivationBackward& op) const {
    if (op.unit() != kNoTensor) return Fp8Binder(binding_).Bind(op);
    return Launcher(ActivationBackwardArgs{.x = Rows(op.x()),
                                           .d_out = Like(op.x(), op.d_out()),
                                           .d_x = Like(op.x(), op.d_x()),
                                           .function = static_cast<Nonlinearity>(op.function()),
                                           .used_rows = Ints(op.used_rows())});
  }

  Kernel operator()(const pb::LogitStats& op) const {
    return Launcher(LogitStatsArgs{.logits = LogitsOf(op), .out = Floats(op.out())});
  }

  Kernel operator()(const pb::CrossEntropy& op) const {
    const Logits logits = LogitsOf(op);
    return Launcher(CrossEntropyArgs{
        .logits = logits,
        .stats = Floats(op.stats()),
        .members = static_cast<int>(binding_[op.stats()].elements() / (2 * logits.values.rows)),
        .state = binding_[op.state()].As<StepState>(),
        .seq_length = rank_.plan().training().seq_length(),
        .losses = Floats(op.losses()),
        .d_logits = Like(op.logits(), op.d_logits()),
        .ignored = Floats(op.ignored())});
  }

  Kernel operator()(const pb::ColumnSum& op) const {
    const Matrix x = Rows(op.x());
    return Launcher(
        ColumnSumArgs{.x = x,
                      .out = Floats(op.out()),
                      .workspace = Workspace<float>(op.workspace(), ColumnSumWorkspaceBytes(x.rows, x.cols)),
                      .weight = op.weight(),
                      .accumulate = binding_.accumulate});
  }

  Kernel operator()(const pb::SumSquares& op) const {
    return Launcher(SumSquaresArgs{.x = binding_[op.x()].data,
                                   .type = Rows(op.x()).type,
                                   .count = binding_[op.x()].elements(),
                                   .out = Floats(op.out()),
                                   .workspace = Workspace<double>(op.workspace(), kSumSquaresWorkspaceBytes),
                                   .weight = op.weight(),
                                   .accumulate = binding_.accumulate});
  }

  Kernel operator()(const pb::PrepareUpdate& op) const {
    return Launcher(PrepareUpdateArgs{.rule = MakeUpdateRule(rank_.plan().optimizer()),
                                      .squares = Floats(op.squares()),
                                      .state = binding_[op.state()].As<StepState>(),
                                      .ignored = Floats(op.ignored()),
                                      .seq_length = rank_.plan().training().seq_length()});
  }

  Kernel operator()(const pb::AdamW& op) const {
    const pb::Optimizer& optimizer = rank_.plan().optimizer();
    for (const TensorId id : {op.gradients(), op.master(), op.mean(), op.variance()}) {
      if (binding_[id].dtype != pb::BF16) Typed(id, pb::F32);
    }
    return Launcher(AdamWArgs{.gradients = Rows(op.gradients()),
                              .state = binding_[op.state()].As<StepState>(),
                              .master = Rows(op.master()),
                              .mean = Rows(op.mean()),
                              .variance = Rows(op.variance()),
                              .weights = Rows(op.weights()),
                              .count = binding_[op.master()].elements(),
                              .beta1 = optimizer.beta1(),
                              .beta2 = optimizer.beta2(),
                              .epsilon = static_cast<float>(optimizer.epsilon()),
                              .weight_decay = op.weight_decay(),
                              .seed = rank_.plan().data().seed()});
  }

  Kernel operator()(const pb::Initialize& op) const {
    const View out = binding_[op.out()];
    std::vector<InitializeArgs> runs;
    for (const Segment& segment :
         Segments(rank_, rank_.program().buckets(static_cast<int>(op.bucket())), op.shard_only())) {
      const pb::Parameter& parameter = rank_.plan().parameters(segment.parameter);
      const auto cols = static_cast<int64_t>(parameter.cols());
      runs.push_back({.out = out.data + segment.offset * ElementBytes(out.dtype),
                      .type = ToType(out.dtype),
                      .count = segment.count,
                      .first = segment.first,
                      .box_cols = segment.box_cols,
                      .corner = segment.box_row * cols + segment.box_col,
                      .parameter_cols = cols,
                      .key = parameter.key(),
                      .mean = parameter.mean(),
                      .deviation = parameter.deviation(),
                      .uniform = parameter.uniform()});
    }
    return {.launch = [zero = ZeroArgs{out.data, out.bytes()}, runs](Stream stream) {
      Launch(zero, ToCuda(stream));
      for (const InitializeArgs& run : runs) Launch(run, ToCuda(stream));
    }};
  }

  Kernel operator()(const pb::Zero& op) const {
    const View out = binding_[op.out()];
    return Launcher(ZeroArgs{out.data, out.bytes()});
  }

  Kernel operator()(const pb::Copy& op) const {
    const View x = binding_[op.x()];
    const View out = Typed(op.out(), x.dtype);
    const int64_t size = ElementBytes(x.dtype);
    CopyArgs args{.x = x.data,
                  .out = out.data,
                  .rows = out.rows,
                  .width = out.cols * size,
                  .x_stride = x.stride * size,
                  .out_stride = out.stride * size};
    if (!op.sources().empty()) {
      args.sources = Upload(op.sources());
      args.tile_rows = static_cast<int64_t>(op.tile_rows());
      args.tile_width = static_cast<int64_t>(op.tile_cols()) * size;
      args.x_tiles_across = x.cols * size / args.tile_width;
    }
    return Launcher(args);
  }

 private:
  static Error NotComputing() { return Error("it moves data between machines, and has no kernel"); }

  template <typename Op>
  Kernel BindFused(const Op& op) const {
    return binder_.gemms_.Bind(ProductOf(op), binding_, OwnProducts(binding_).For(op),
                               (*this)(ActivationOf(op)));
  }

  template <typename T>
  const T* Upload(const google::protobuf::RepeatedField<T>& list) const {
    return static_cast<const T*>(
        binder_.Upload({reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T)}));
  }

  // Add and Norm share these fields.
  template <typename Op>
  AddArgs Addition(const Op& op, TensorId out) const {
    return {.x = Rows(op.x()),
            .bias = Like(op.x(), op.bias()),
            .residual = Like(op.x(), op.residual()),
            .out = Like(op.x(), out),
            .token_ids = Longs(op.token_ids()),
            .dropout = op.dropout().probability(),
            .key = op.dropout().key()};
  }

  template <typename Op>
  Logits LogitsOf(const Op& op) const {
    const Matrix values = Rows(op.logits());
    const int64_t first_id = rank_.Coordinate(op.vocab_axis()) * values.cols;
    return {.values = values,
            .labels = Ints(op.labels()),
            .first_id = first_id,
            .real_cols = static_cast<int>(std::clamp<int64_t>(op.vocab() - first_id, 0, values.cols))};
  }

  Binder& binder_;
};

Kernel Binder::Bind(const pb::Op& op, const Binding& binding) {
  try {
    return VisitOp(op, Visitor(*this, binding));
  } catch (const NoFastKernel& reason) {
    return BindTwin(op, binding, ordinal_, reason.what());
  } catch (const Error& error) {
    throw Error("op `{}` cannot run on the GPU: {}", op.name(), error.what());
  }
}

const void* Binder::Upload(std::string_view bytes) {
  if (const auto found = uploads_.find(bytes); found != uploads_.end()) return found->second.get();
  void* address = nullptr;
  Check(cudaMalloc(&address, bytes.size()), "allocate an op's constants");
  DeviceMemory memory(address);
  Check(cudaMemcpyAsync(address, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_),
        "copy an op's constants");
  Check(cudaStreamSynchronize(stream_), "copy an op's constants");
  uploads_.emplace(bytes, std::move(memory));
  return address;
}

}  // namespace mplan::gpu
