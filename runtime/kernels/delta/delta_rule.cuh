// The delta rule's kernels, in their order.
#pragma once

#include "runtime/kernels/delta/chunk_gradients.cuh"
#include "runtime/kernels/delta/scan.cuh"
#include "runtime/kernels/delta/solve.cuh"

namespace mplan::gpu {

template <typename Engine>
void RunDeltaRule(const DeltaNetArgs& args, cudaStream_t stream) {
  WithHalfType(args.x.type, [&]<typename T>() {
    static_assert(sizeof(GradientTiles<T>) <= Engine::kSharedBytes);
    const dim3 chunk_heads(args.Chunks() * args.value_heads);
    Run(SolveKernel<Engine, T>, {chunk_heads, dim3(kGroupThreads), sizeof(SolveTiles<T>)}, stream, args);
    if (!args.d_out) return RunScan<Engine, T, Scan::kOutputs>(args, stream);
    RunScan<Engine, T, Scan::kStates>(args, stream);
    RunScan<Engine, T, Scan::kGradients>(args, stream);
    Run(ChunkGradientsKernel<Engine, T>, {chunk_heads, dim3(kGroupThreads), sizeof(GradientTiles<T>)}, stream,
        args);
  });
}

}  // namespace mplan::gpu
