// Ops as CUDA or HIP graphs, with the host's own work between them.
#pragma once

#include <functional>
#include <vector>

#include "kernels/device/gpu/stream.h"

namespace tessera::gpu {

class GpuDevice;

class Graph {
 public:
  // `ops` enqueue on `stream`, but nothing runs yet.
  void record(Stream& stream, const std::function<void()>& ops);
  // For `ops` to call: the graph ends here, and the next follows `work`.
  void insert(const std::function<void()>& work);

  void play(GpuDevice& device) const;

 private:
  struct Part {
    Owned<GPU_API(GraphExec_t)> graph;
    std::function<void()> then;  // The last has none.
  };

  void begin_graph();
  void end_graph();

  StreamHandle recorder_ = nullptr;  // Within record().
  std::vector<Part> parts_;
};

}  // namespace tessera::gpu
