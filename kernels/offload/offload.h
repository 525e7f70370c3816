// Weights that a GPU's ops use, but that lie in the host's memory. docs/internals/offload.md has
// the design.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "kernels/device/device.h"
#include "kernels/offload/expert_cache_counts.h"
#include "kernels/offload/host_rates.h"

namespace tessera {

struct OffloadOptions {
  int threads = 0;  // Of the CPU; 0: one for each core but one.
  // The GPU computes every weight that it can reach, so that no bit depends on what is cached.
  bool invariant = false;
  // For tests: rates in place of the measured ones, and the most bytes to pin.
  std::optional<HostRates> rates;
  size_t max_pinned = SIZE_MAX;
};

// Its matrices serve the four GEMM ops, and its experts the MoE ops, of the device that opened it.
// It keeps them alive, and refuses block-diagonal matrices and subsets of experts.
class Offload : public WeightLoader {
 public:
  // For EmbedOp alone, which then reads its rows across the link.
  virtual std::unique_ptr<Matrix> load_embedding(std::span<const HostMatrix> parts) = 0;

  // Ends the loading. It allocates the staging memory, and as much of an expert cache as then fits
  // in `vram` more bytes.
  virtual void reserve(int decode_rows, size_t vram) = 0;

  virtual std::string describe() const = 0;
  virtual ExpertCacheCounts counts() const = 0;  // Any thread may ask.
};

// What a matrix takes in the host's memory.
size_t offloaded_bytes(const HostMatrix& matrix);

// The VRAM through which offloaded weights pass, given the offloaded_bytes() of the largest matrix
// and of the largest layer of experts. The tiles of the largest of either come on top.
inline constexpr int kStagingBuffers = 3;
constexpr size_t staging_bytes(size_t matrix, size_t experts) {
  return kStagingBuffers * matrix > experts ? kStagingBuffers * matrix : experts;
}

}  // namespace tessera
