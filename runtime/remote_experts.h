// MoE layers whose experts lie on two devices. The first runs the router, and sends the routes with
// the input. Both then sum their own experts' outputs at the same time, and the first adds the two
// sums.
#pragma once

#include <cstddef>

#include "kernels/device/link.h"
#include "kernels/moe/ops.h"
#include "models/layers/split_moe.h"
#include "runtime/device_threads.h"

namespace tessera {

// Called on the first device's thread.
class RemoteExperts final : public SplitMoe {
 public:
  // `most` covers the experts of every layer.
  RemoteExperts(Device& first, Device& second, DeviceThreads& threads, const ExpertShape& most,
                int rows, bool staged);
  static size_t bytes(const ExpertShape& most, int rows);  // On either device.

  void run(const MoeOp& op, const Experts& remote, Phase phase) override;

  bool is_direct() const { return there_.is_direct(); }
  void close();  // As Link::close().

 private:
  void run_on_both(const MoeOp& op, const Experts& remote, Phase phase);
  void run_remote(const Experts& experts, int rows, Phase phase);

  Device& first_;
  Device& second_;
  DeviceThreads& threads_;
  Buffer outgoing_;                // On the first device.
  Buffer incoming_, activations_;  // On the second.
  Link there_, back_;              // Used strictly alternately.
};

}  // namespace tessera
