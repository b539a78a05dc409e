// A transfer starts before a GEMM that has nothing to do with it, if one is near. Otherwise a tensor-parallel
// transfer and its own GEMM go chunk by chunk.

#include <algorithm>

#include "compiler/ir/uses.h"
#include "compiler/passes/fusion/copy_engines.h"
#include "compiler/passes/fusion/sink_gemms.h"
#include "compiler/passes/passes.h"

namespace mplan {
namespace {

class Overlapper {
 public:
  explicit Overlapper(Module& module)
      : spec_(module.spec),
        tensors_(module.tensors),
        has_peer_memory_(module.spec.parallel.peer_memory &&
                         module.spec.cluster.gpus_per_node % module.spec.parallel.tensor == 0),
        copy_engines_(module) {}

  void StartEarly(Code& code) const {
    const auto is_of_context = [](const Instruction& next) {
      const pb::Collective& op = next.op.collective();
      return (op.axis() == pb::CONTEXT || op.axis() == pb::CONTEXT_OUTER) &&
             (op.kind() == pb::Collective::ALL_GATHER || op.kind() == pb::Collective::REDUCE_SCATTER);
    };
    const auto can_overlap = [&](const Instruction& next) { return Chunks(next) > 1 || is_of_context(next); };
    // A GEMM's inputs live for as long as it is put off, so it comes from no further back than a layer has
    // GEMMs. With FSDP in a pipeline, a late gradient would hold its whole pass up.
    const ParallelSpec& parallel = spec_.parallel;
    const int most_back = parallel.fsdp && parallel.pipeline > 1 ? 1 : 6;
    for (const size_t hidden : SinkGemms(tensors_, code, most_back, can_overlap)) {
      if (is_of_context(code[hidden])) code[hidden].op.set_stream(kContextStream);
    }
  }

  Code CutIntoChunks(const Code& code) {
    Code cut;
    for (size_t i = 0; i < code.size(); ++i) {
      const bool feeds = i + 1 < code.size() && Chunks(code[i + 1]) > 1 && IsTokenGemm(code[i]) &&
                         code[i].op.gemm().out() == code[i + 1].op.collective().x();
      const bool is_fed = i > 0 && Feeds(code[i - 1], code[i]);
      // A scatter that has a weight's gradient to hide behind needs no split GEMM, which is slower.
      const bool interleave = feeds && (i + 2 == code.size() || !IsGemm(code[i + 2]));
      const bool feeds_next = i + 1 < code.size() && Feeds(code[i], code[i + 1]);
      if (interleave || is_fed) {
        const int64_t chunks = Chunks(code[interleave ? i + 1 : i - 1]);
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
          cut.push_back(ChunkOf(code[i], chunk, chunks));
          if (interleave) cut.push_back(ChunkOf(code[i + 1], chunk, chunks));
        }
        if (interleave) ++i;
      } else if (Chunks(code[i]) > 1) {
        AppendTransfer(code[i], feeds_next, cut);
      } else {
        cut.push_back(code[i]);
      }
    }
    return cut;
  }

 private:
  static bool IsGemm(const Instruction& instruction) { return instruction.op.has_gemm(); }

  // A weight's gradient sums over the tokens. Every other GEMM has a row for each.
  bool IsTokenGemm(const Instruction& instruction) const {
    return IsGemm(instruction) && !MakesWeightGradient(tensors_, instruction.op);
  }

  bool Feeds(const Instruction& gather, const Instruction& gemm) const {
    return Chunks(gather) > 1 && IsTokenGemm(gemm) && gemm.op.gemm().a() == gather.op.collective().out();
  }

  // Above 1 for the gathers and scatters of tokens that are held in chunks.
  int64_t Chunks(const Instruction& instruction) const {
    if (!instruction.op.has_collective()) return 1;
    const pb::Collective& op = instruction.op.collective();
    const Sharding& from = tensors_.ShardingOf(op.x());
    const Sharding& to = tensors_.ShardingOf(op.out());
    return from != to ? std::max(from.chunks, to.chunks) : 1;
  }

  Instruction ChunkOf(Instruction instruction, int64_t chunk, int64_t chunks) {
    if (chunks == 1) return instruction;
    const auto part = [&](TensorId id) {
      const int64_t rows = id != kNoTensor ? tensors_.TypeOf(id).rows / chunks : 0;
      return id != kNoTensor ? tensors_.Rows(id, chunk * rows, rows) : id;
    };
    if (IsGemm(instruction)) {
      pb::Gemm& op = *instruction.op.mutable_gemm();
      op.set_a(part(op.a()));
      if (op.scaling() == pb::ROW_BLOCKS) op.set_a_scale(part(op.a_scale()));
      op.set_addend(part(op.addend()));
      op.set_out(part(op.out()));
    } else {
      pb::Collective& op = *instruction.op.mutable_collective();
      op.set_x(part(op.x()));
      op.set_out(part(op.out()));
      instruction.op.set_stream(kTensorStream);
    }
    return instruction;
  }

  void AppendTransfer(const Instruction& transfer, bool is_awaited_by_chunk, Code& code) {
    const int64_t chunks = Chunks(transfer);
    const bool by_copy_engines =
        has_peer_memory_ && copy_engines_.Win(transfer.op, chunks, is_awaited_by_chunk ? chunks - 1 : chunks);
    if (!is_awaited_by_chunk && !by_copy_engines) {
      pb::Op& op = code.emplace_back(transfer).op;
      op.set_stream(kTensorStream);
      op.mutable_collective()->set_chunks(chunks);
      return;
    }
    Code parts;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      parts.push_back(ChunkOf(transfer, chunk, chunks));
      if (by_copy_engines) copy_engines_.TakeOver(parts.back(), code);
    }
    code.insert(code.end(), parts.begin(), parts.end());
  }

  const Spec& spec_;
  Tensors& tensors_;
  bool has_peer_memory_;
  CopyEngines copy_engines_;
};

}  // namespace

void OverlapTransfers(Module& module) {
  if (!module.spec.parallel.tensor_overlap && module.spec.parallel.context == 1) return;
  Overlapper overlapper(module);
  for (Graph* graph : module.Graphs()) {
    overlapper.StartEarly(graph->code);
    graph->code = overlapper.CutIntoChunks(graph->code);
  }
}

}  // namespace mplan
