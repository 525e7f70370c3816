#include "kernels/device/gpu/graph.h"

#include <utility>

#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {
namespace {

constexpr const char* kDoing = "recording a graph";

Status end_capture(StreamHandle stream, Owned<GPU_API(Graph_t)>& graph) {
  GPU_API(Graph_t) captured = nullptr;
  const Status status = GPU_API(StreamEndCapture)(stream, &captured);
  if (captured != nullptr)
    graph.reset(captured, [](auto owned) { static_cast<void>(GPU_API(GraphDestroy)(owned)); });
  return status;
}

}  // namespace

// Captures on a stream of its own: other threads use the main stream's events, which HIP forbids
// during a capture.
void Graph::capture(Stream& stream, const std::function<void()>& ops) {
  const Owned<StreamHandle> capture_stream = create_stream();
  capture_handle_ = capture_stream.get();
  begin_graph();
  stream.capturing = this;
  const auto restore = [&stream, usual = std::exchange(stream.handle, capture_handle_)] {
    stream.handle = usual;
    stream.capturing = nullptr;
  };
  try {
    ops();
  } catch (...) {
    restore();
    Owned<GPU_API(Graph_t)> unfinished;
    static_cast<void>(end_capture(capture_handle_, unfinished));
    throw;
  }
  restore();
  end_graph();
}

void Graph::insert(const std::function<void()>& work) {
  end_graph();
  parts_.back().then = work;
  begin_graph();
}

// The host's work between two graphs may select another device, so each launch selects this one
// again.
void Graph::replay(GpuDevice& device) const {
  for (const auto& [graph, then] : parts_) {
    check(GPU_API(GraphLaunch)(graph.get(), device.stream().handle), "replaying a graph");
    if (then) then();
  }
}

void Graph::begin_graph() {
  check(GPU_API(StreamBeginCapture)(capture_handle_, GPU_API(StreamCaptureModeThreadLocal)),
        kDoing);
}

void Graph::end_graph() {
  Owned<GPU_API(Graph_t)> graph;
  check(end_capture(capture_handle_, graph), kDoing);
  GPU_API(GraphExec_t) runnable = nullptr;
  check(GPU_API(GraphInstantiateWithFlags)(&runnable, graph.get(), 0), kDoing);
  parts_.push_back(
      {{runnable, [](auto owned) { static_cast<void>(GPU_API(GraphExecDestroy)(owned)); }}, {}});
}

}  // namespace tessera::gpu
