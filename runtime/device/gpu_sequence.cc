#include "runtime/device/gpu_sequence.h"

#include <nvtx3/nvToolsExt.h>

#include <deque>
#include <map>
#include <memory>

#include "runtime/device/graph_cuts.h"
#include "support/error.h"

namespace mplan::gpu {
namespace {

using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;

void Record(const Event& event, cudaStream_t stream) {
  Check(cudaEventRecord(event.get(), stream), "record an event");
}
void Await(const Event& event, cudaStream_t stream) {
  Check(cudaStreamWaitEvent(stream, event.get()), "await an event");
}

// What Nsight shows around the launches of its scope.
class Range {
 public:
  explicit Range(const std::string& name) { nvtxRangePushA(name.c_str()); }
  ~Range() { nvtxRangePop(); }
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
};

// Kernels on their streams, with the events between them.
class StreamedRun {
 public:
  StreamedRun(std::vector<StreamedKernel> kernels, Streams& streams) : main_(streams[0]) {
    for (StreamedKernel& streamed : kernels) {
      Step step{
          .name = streamed.name, .kernel = std::move(streamed.kernel), .stream = streams[streamed.stream]};
      for (const int earlier : streamed.after) {
        Step& awaited = steps_.at(earlier);
        if (awaited.stream == step.stream) continue;
        if (!awaited.done) awaited.done = MakeEvent(cudaEventDisableTiming);
        step.after.push_back(earlier);
      }
      if (streamed.stream != 0 && !sides_.contains(streamed.stream)) {
        sides_[streamed.stream] = {step.stream, MakeEvent(cudaEventDisableTiming)};
      }
      steps_.push_back(std::move(step));
    }
    if (!sides_.empty()) fork_ = MakeEvent(cudaEventDisableTiming);
  }

  void Enqueue() const {
    if (fork_) Record(fork_, main_);
    for (const auto& [index, side] : sides_) Await(fork_, side.stream);
    for (const Step& step : steps_) {
      for (const int earlier : step.after) Await(steps_[earlier].done, step.stream);
      const Range range(step.name);
      step.kernel.launch(step.stream);
      if (step.done) Record(step.done, step.stream);
    }
    for (const auto& [index, side] : sides_) {
      Record(side.join, side.stream);
      Await(side.join, main_);
    }
  }

  Graph Capture() const {
    for (const Step& step : steps_) {
      if (!step.kernel.capturable) throw Error("a kernel that cannot be captured was put in a CUDA graph");
    }
    // Other threads go on calling CUDA meanwhile, which the default mode forbids.
    Check(cudaStreamBeginCapture(main_, cudaStreamCaptureModeThreadLocal), "start capturing a graph");
    cudaGraph_t graph = nullptr;
    try {
      Enqueue();
    } catch (...) {
      if (cudaStreamEndCapture(main_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    Check(cudaStreamEndCapture(main_, &graph), "capture a graph");
    return Graph(graph);
  }

 private:
  struct Step {
    std::string name;
    Kernel kernel;
    cudaStream_t stream = nullptr;
    std::vector<int> after;
    Event done;  // Only if a later step awaits it.
  };
  struct Side {
    cudaStream_t stream = nullptr;
    Event join;
  };

  cudaStream_t main_;
  std::vector<Step> steps_;
  std::map<int, Side> sides_;
  Event fork_;
};

}  // namespace

class GpuSideStream final : public SideStream {
 public:
  GpuSideStream(cudaStream_t main, SideStreams& all) : all_(all), main_(main), stream_(own_[1]) {
    all_.alive_.insert(this);
  }
  ~GpuSideStream() override { all_.alive_.erase(this); }
  GpuSideStream(const GpuSideStream&) = delete;
  GpuSideStream& operator=(const GpuSideStream&) = delete;

  void KeepQueue() const {
    if (!unawaited_.empty()) Record(in_use_, stream_);
  }

  void Enqueue(const Kernel& kernel) override {
    Record(ready_, main_);
    Await(ready_, stream_);
    kernel.launch(stream_);
    if (spare_.empty()) spare_.push_back(MakeEvent(cudaEventDisableTiming));
    Record(unawaited_.emplace_back(std::move(spare_.back())), stream_);
    spare_.pop_back();
  }

  // A wait is for the event's latest record, so the event is free again at once.
  void AwaitAllBut(int latest) override {
    if (std::ssize(unawaited_) > latest) Await(unawaited_[unawaited_.size() - latest - 1], main_);
    for (; std::ssize(unawaited_) > latest; unawaited_.pop_front())
      spare_.push_back(std::move(unawaited_.front()));
  }

 private:
  SideStreams& all_;
  cudaStream_t main_;
  Streams own_;
  cudaStream_t stream_;
  Event ready_ = MakeEvent(cudaEventDisableTiming);
  Event in_use_ = MakeEvent(cudaEventDefault);  // It takes the time, so each record passes through the queue.
  std::deque<Event> unawaited_;
  std::vector<Event> spare_;
};

std::unique_ptr<SideStream> SideStreams::Make(cudaStream_t main) {
  return std::make_unique<GpuSideStream>(main, *this);
}

void SideStreams::KeepQueues() const {
  for (const GpuSideStream* side : alive_) side->KeepQueue();
}

cudaStream_t Streams::operator[](int index) {
  while (std::ssize(streams_) <= index) {
    int lowest = 0;
    int highest = 0;
    Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "list stream priorities");
    cudaStream_t stream = nullptr;
    Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, streams_.empty() ? lowest : highest),
          "create a stream");
    streams_.emplace_back(stream);
  }
  return streams_.at(index).get();
}

std::function<void()> MakeSequence(std::vector<StreamedKernel> kernels, bool as_graph, Streams& streams,
                                   const SideStreams& sides) {
  const std::string block = kernels.empty() ? "" : kernels.front().block;
  if (!as_graph) {
    return [run = std::make_shared<const StreamedRun>(std::move(kernels), streams), block] {
      const Range range(block);
      run->Enqueue();
    };
  }

  struct Piece {
    std::shared_ptr<const StreamedRun> run;
    std::shared_ptr<CUgraphExec_st> graph;
  };
  std::vector<Piece> pieces;
  for (std::vector<StreamedKernel>& piece : CutIntoGraphs(std::move(kernels))) {
    const auto run = std::make_shared<const StreamedRun>(std::move(piece), streams);
    cudaGraphExec_t instance = nullptr;
    Check(cudaGraphInstantiate(&instance, run->Capture().get(), cudaGraphInstantiateFlagUseNodePriority),
          "build a graph");
    pieces.push_back({run, {instance, cudaGraphExecDestroy}});
    // Otherwise the first replay would allocate.
    Check(cudaGraphUpload(instance, streams[0]), "upload a graph");
  }
  return [pieces, block, &sides, stream = streams[0]] {
    const Range range(block);
    for (const Piece& piece : pieces) {
      sides.KeepQueues();
      Check(cudaGraphLaunch(piece.graph.get(), stream), "replay a graph");
    }
  };
}

}  // namespace mplan::gpu
