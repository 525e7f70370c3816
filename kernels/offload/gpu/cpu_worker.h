// The thread that answers a GPU's Mailbox, with the CPU's kernels.
#pragma once

#include <semaphore>
#include <thread>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/offload/gpu/host_weight.h"

namespace tessera::gpu {

class CpuWorker {
 public:
  // A request names one of `weights` by its index, and has at most `rows` rows. The device's stream
  // must have ended before the worker does.
  CpuWorker(GpuDevice& device, std::vector<HostWeight*> weights, int rows);

  const Mailbox& mailbox() const { return box_; }

  // Says that requests may come soon. The worker finds them anyway, but later the longer it idles.
  void wake();

 private:
  void serve(const std::stop_token& stop);

  std::vector<HostWeight*> weights_;
  std::vector<Buffer> memory_;
  Mailbox box_;
  std::counting_semaphore<> woken_{0};
  std::jthread thread_;  // Last, as it uses all the rest.
};

}  // namespace tessera::gpu
