// Quantises matrices as they load, so that the host holds one at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/device/thread_pool.h"
#include "kernels/quant/tensor_type.h"

namespace tessera {

class Quantiser {
 public:
  explicit Quantiser(int threads);  // 0: one for each core.

  // The parts as `type`, which is Q8_0, Q4_0 or F32. Their bytes last until the next call.
  std::vector<HostMatrix> convert(std::span<const HostMatrix> parts, TensorType type);
  cpu::ThreadPool& pool() { return pool_; }

 private:
  void encode(const HostMatrix& from, TensorType type, uint8_t* to);

  cpu::ThreadPool pool_;
  std::vector<uint8_t> bytes_;
};

}  // namespace tessera
