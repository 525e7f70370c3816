// Ops as CUDA or HIP graphs, with the host's own work between them.
#pragma once

#include <functional>
#include <vector>

#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

class GpuDevice;

class Graph {
 public:
  // Captures what `ops` enqueues on `stream`. Nothing runs yet.
  void capture(Stream& stream, const std::function<void()>& ops);
  // A graph break, for `ops` to call: the current graph ends here, and the next one follows `work`.
  void insert(const std::function<void()>& work);

  void replay(GpuDevice& device) const;

 private:
  struct Part {
    Owned<GPU_API(GraphExec_t)> graph;
    std::function<void()> then;  // The last has none.
  };

  void begin_graph();
  void end_graph();

  StreamHandle capture_handle_ = nullptr;  // Within capture().
  std::vector<Part> parts_;
};

}  // namespace tessera::gpu
