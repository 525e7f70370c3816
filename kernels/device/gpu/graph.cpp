#include "kernels/device/gpu/graph.h"

#include <utility>

#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {
namespace {

constexpr const char* kDoing = "recording a graph";

Status end_capture(Stream stream, Owned<GPU_API(Graph_t)>& graph) {
  GPU_API(Graph_t) captured = nullptr;
  const Status status = GPU_API(StreamEndCapture)(stream, &captured);
  if (captured != nullptr)
    graph.reset(captured, [](auto owned) { static_cast<void>(GPU_API(GraphDestroy)(owned)); });
  return status;
}

}  // namespace

// On a stream of its own: other threads use the queue's events, which HIP forbids during a capture.
void Recording::record(Queue& queue, const std::function<void()>& ops) {
  const Owned<Stream> recorder = create_stream();
  recorder_ = recorder.get();
  begin_graph();
  queue.recording = this;
  const auto restore = [&queue, usual = std::exchange(queue.stream, recorder_)] {
    queue.stream = usual;
    queue.recording = nullptr;
  };
  try {
    ops();
  } catch (...) {
    restore();
    Owned<GPU_API(Graph_t)> unfinished;
    static_cast<void>(end_capture(recorder_, unfinished));
    throw;
  }
  restore();
  end_graph();
}

void Recording::insert(const std::function<void()>& work) {
  end_graph();
  parts_.back().then = work;
  begin_graph();
}

// The work in between may select another device.
void Recording::play(GpuDevice& device) const {
  for (const auto& [graph, then] : parts_) {
    check(GPU_API(GraphLaunch)(graph.get(), device.queue().stream), "replaying a graph");
    if (then) then();
  }
}

void Recording::begin_graph() {
  check(GPU_API(StreamBeginCapture)(recorder_, GPU_API(StreamCaptureModeThreadLocal)), kDoing);
}

void Recording::end_graph() {
  Owned<GPU_API(Graph_t)> graph;
  check(end_capture(recorder_, graph), kDoing);
  GPU_API(GraphExec_t) runnable = nullptr;
  check(GPU_API(GraphInstantiateWithFlags)(&runnable, graph.get(), 0), kDoing);
  parts_.push_back(
      {{runnable, [](auto owned) { static_cast<void>(GPU_API(GraphExecDestroy)(owned)); }}, {}});
}

}  // namespace tessera::gpu
