#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/tokens/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {

Kernel Bind(const pb::SplitBatch& op, const BindContext& at) {
  return Launcher(SplitBatchArgs{.samples = at.Ints(op.samples()),
                                 .sample_ids = at.Longs(op.sample_ids()),
                                 .tokens = at.Ints(op.tokens()),
                                 .labels = at.Ints(op.labels()),
                                 .positions = at.Ints(op.positions()),
                                 .global_positions = at.Longs(op.global_positions()),
                                 .rows = at[op.tokens()].elements(),
                                 .seq_length = at[op.samples()].cols - 1,
                                 .member = at.rank().Coordinate(op.context_axis()),
                                 .members = at.rank().GroupSize(op.context_axis())});
}

Kernel Bind(const pb::FindDocuments& op, const BindContext& at) {
  return Launcher(FindDocumentsArgs{.samples = at.Ints(op.samples()),
                                    .positions = at.Ints(op.positions()),
                                    .ends = at.Floats(op.ends()),
                                    .batch = at[op.samples()].rows,
                                    .seq_length = static_cast<int>(at[op.samples()].cols - 1),
                                    .end_token = static_cast<int32_t>(op.end_token()),
                                    .member = at.rank().Coordinate(op.context_axis()),
                                    .members = at.rank().GroupSize(op.context_axis())});
}

Kernel Bind(const pb::Embed& op, const BindContext& at) {
  const Matrix table = at.Rows(op.table());
  return Launcher(EmbedArgs{.ids = at.Ints(op.ids()),
                            .table = table,
                            .addend = at.Like(op.table(), op.addend()),
                            .out = at.Like(op.table(), op.out()),
                            .first_id = at.rank().Coordinate(op.vocab_axis()) * table.rows,
                            .scale = op.has_scale() ? op.scale() : 1});
}

Kernel Bind(const pb::EmbedBackward& op, const BindContext& at) {
  const Matrix d_out = at.Rows(op.d_out());
  const Matrix d_table = ToMatrix(at.Typed(op.d_table(), pb::F32));
  const int64_t bytes = EmbedBackwardWorkspaceBytes(d_out.rows);
  return Launcher(EmbedBackwardArgs{.ids = at.Ints(op.ids()),
                                    .d_out = d_out,
                                    .d_table = d_table,
                                    .workspace = at.Workspace<std::byte>(op.workspace(), bytes),
                                    .workspace_bytes = bytes,
                                    .first_id = at.rank().Coordinate(op.vocab_axis()) * d_table.rows,
                                    .pad_token = op.has_pad_token() ? int64_t{op.pad_token()} : -1,
                                    .accumulate = at.accumulate(),
                                    .scale = op.has_scale() ? op.scale() : 1});
}

Kernel Bind(const pb::ShiftBatch& op, const BindContext& at) {
  return Launcher(ShiftBatchArgs{.samples = at.Ints(op.samples()),
                                 .tokens = at.Ints(op.tokens()),
                                 .labels = at.Ints(op.labels()),
                                 .ignored = at.Floats(op.ignored()),
                                 .rows = at[op.tokens()].elements(),
                                 .seq_length = at[op.samples()].cols - 1,
                                 .member = at.rank().Coordinate(op.context_axis()),
                                 .members = at.rank().GroupSize(op.context_axis()),
                                 .distance = static_cast<int>(op.distance()),
                                 .end_token = static_cast<int32_t>(op.end_token()),
                                 .within_documents = op.within_documents(),
                                 .masks_ends = op.masks_ends()});
}

}  // namespace mplan::gpu
