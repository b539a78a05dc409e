// Dense GEMMs, alone and fused with SwiGLU.

#include "schema/fused_gemm.h"
#include "schema/kernel_limits.h"
#include "schema/ops/casts.h"
#include "schema/ops/definition.h"

namespace mplan::definitions {
namespace {

Dims Oriented(Dims dims, bool transposed) {
  return transposed ? Dims{dims.dtype, dims.cols, dims.rows} : dims;
}

void CheckGemm(const pb::Gemm& op, const Checker& c) {
  const Dims a = Oriented(c[op.a()], op.transpose_a());
  const Dims b = Oriented(c[op.b()], op.transpose_b());
  const bool in_fp8 = IsFp8(a.dtype);
  if (in_fp8) {
    c.Require(op.transpose_b() && !op.transpose_a(), "an FP8 GEMM must transpose `b` alone");
  } else {
    c.Typed(op.b(), c.Float(op.a()).dtype);
    c.Require(!op.fast_accumulation(), "only an FP8 GEMM has fast accumulation");
  }
  CheckFp8Operands(c, {op.a(), op.b(), op.a_scale(), op.b_scale(), op.scaling()});
  c.Require(a.cols == b.rows, "`a` and `b` must have the same depth");
  const pb::DType narrow = in_fp8 ? pb::BF16 : a.dtype;
  const Dims out = {c[op.out()].dtype == pb::F32 ? pb::F32 : narrow, a.rows, b.cols};
  c.Is(op.out(), out);
  c.Is(op.addend(), out);
  c.Is(op.bias(), {narrow, 1, out.cols});
  c.Require(op.addend() == kNoTensor || c.op().accumulation() == pb::Op::OVERWRITE,
            "a GEMM that accumulates has no addend");
  c.Require(op.scaling() != pb::ROW_BLOCKS || out.dtype == pb::BF16, "blocks of rows give bf16");
  c.Require(op.scaling() != pb::COLUMN_BLOCKS || (op.bias() == kNoTensor && op.addend() == kNoTensor),
            "blocks of columns take no bias and no addend");
}

// The bytes are those of the whole op, of which the GEMM may be a part.
OpWork GemmWork(const pb::Gemm& op, const Context& c) {
  return {.flops = 2 * c[op.a()].elements() * c[op.out()].cols,
          .bytes = c.OperandBytes(),
          .in_fp8 = IsFp8(c[op.a()].dtype)};
}

Sizes GemmSizes(const pb::Gemm& op, const Context& c, const OpWork& work) {
  const Dims out = c[op.out()];
  return {.rows = out.rows,
          .cols = out.cols,
          .depth = Oriented(c[op.a()], op.transpose_a()).cols,
          .bytes = work.bytes};
}

// cuBLASLt has FP8 kernels only for tensor cores, whose rows must all start at aligned addresses.
std::string GemmReason(const pb::Gemm& op, const Context& c) {
  if (!IsFp8(c[op.a()].dtype)) return "";
  const Dims out = c[op.out()];
  const double out_bytes = out.cols * static_cast<double>(ElementBytes(out.dtype));
  return Unless(Divides(gpu::kOperandAlignment, c[op.a()].cols) &&
                    Divides(gpu::kOperandAlignment, out_bytes) &&
                    c.AreAligned({op.a(), op.b(), op.bias(), op.addend(), op.out(), op.b_scale()}),
                "FP8 GEMMs take only rows that start at multiples of {} bytes", gpu::kOperandAlignment);
}

void CheckSwigluGemm(const pb::SwigluGemm& op, const Checker& c) {
  const Cast cast = CastOf(op);
  const Dims x = cast ? c[op.x()] : c.Float(op.x());
  const Dims projected = {cast ? pb::BF16 : x.dtype, x.rows, c[op.matrix()].rows};
  c.Require(Divides(2, projected.cols), "the matrix must have as many gates as values");
  c.Is(op.matrix(), {x.dtype, projected.cols, x.cols});
  c.Is(op.projected(), projected);
  CheckFp8Operands(c, {op.x(), op.matrix(), op.x_scale(), op.matrix_scale()});
  CheckResult(c, cast, {projected.dtype, x.rows, projected.cols / 2});
  c.Require(!cast || (x.dtype == pb::E4M3 && FormatOf(cast, c) == pb::E4M3), "a cast is from E4M3 to E4M3");
}

std::string SwigluGemmReason(const pb::SwigluGemm& op, const Context& c) {
  if (!CastOf(op)) return "";
  return FirstReason({GemmReason(GemmOf(op), c), CastReason(c, {op.out(), op.transposed()}),
                      Unless(Divides(16, c[op.projected()].cols),
                             "a fused activation writes FP8 only in whole multiples of 8 columns")});
}

constexpr Traits kFusedGemm = {kKernel, CostClass::kGemm, kNoWeightRole, kNeverTap};

constexpr auto kFusedWork = [](const auto& op, const Context& c) { return GemmWork(GemmOf(op), c); };

constexpr auto kFusedSizes = [](const auto& op, const Context& c, const OpWork& work) {
  return GemmSizes(GemmOf(op), c, work);
};

}  // namespace

constinit const Definition<pb::Gemm> kGemmOp = {
    .traits = {kKernel, CostClass::kGemm, kSumsGradient, kNeverTap},
    .check = CheckGemm,
    .routed = kNotRouted,
    .work = GemmWork,
    .profile_name = "gemm",
    .sizes = GemmSizes,
    .flavour =
        [](const pb::Gemm& op, const Context& c) {
          return Flavour({{op.transpose_a(), "transpose_a"},
                          {op.transpose_b(), "transpose_b"},
                          {op.fast_accumulation(), "fast_sums"},
                          {op.scaling() != pb::PER_TENSOR, "blockwise"},
                          {c[op.out()].dtype == pb::F32, "to_fp32"},
                          {op.addend(), "addend"},
                          {c.accumulates(), "add"}});
        },
    .support = {GemmReason, kWorksInFp32},
};

// Where no fused kernel serves these two, cuBLASLt's GEMM and the activation's kernel do.
constinit const Definition<pb::SwigluGemm> kSwigluGemmOp = {
    .traits = kFusedGemm,
    .check = CheckSwigluGemm,
    .routed = kNotRouted,
    .work = kFusedWork,
    .profile_name = "swiglu_gemm",
    .sizes = kFusedSizes,
    .flavour = kPlain,
    .support = {SwigluGemmReason, kWorksInFp32},
};

constinit const Definition<pb::SwigluGemmBackward> kSwigluGemmBackwardOp = {
    .traits = kFusedGemm,
    .check =
        [](const pb::SwigluGemmBackward& op, const Checker& c) {
          const Dims d_y = c.Float(op.d_y());
          const double width = c[op.d_out()].cols;
          c.Is(op.d_out(), {d_y.dtype, d_y.rows, width});
          c.Is(op.matrix(), {d_y.dtype, d_y.cols, width});
          for (const TensorId id : {op.projected(), op.d_projected()})
            c.Is(id, {d_y.dtype, d_y.rows, 2 * width});
        },
    .routed = kNotRouted,
    .work = kFusedWork,
    .profile_name = "swiglu_gemm_backward",
    .sizes = kFusedSizes,
    .flavour = kPlain,
    .support = NoFallback(),
};

}  // namespace mplan::definitions
