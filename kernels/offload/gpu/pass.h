// What an offloaded weight's op works with, beside its own arguments.
#pragma once

#include <cstdint>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/offload/gpu/mailbox.h"
#include "kernels/offload/gpu/streamer.h"

namespace tessera::gpu {

struct OffloadPass {
  GpuDevice& device;
  Streamer& streamer;
  const Mailbox& mailbox;
  int weight = 0;  // As in CpuRequest.
  // Whether the weight is streamed whole. If not, the GPU fetches `link_share` of what it lacks,
  // while the CPU computes the rest.
  bool streams = false;
  double link_share = 0;
};

}  // namespace tessera::gpu
