// One offloaded weight's only copy: in the CPU's packed layout, and pinned if the system allows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/offload/gpu/mailbox.h"
#include "kernels/offload/host_rates.h"
#include "kernels/quant/gpu/repack_packed.h"

namespace tessera::gpu {

// Runs of host memory that land one after another in a staging buffer.
using Transfer = std::vector<std::span<const uint8_t>>;

class HostWeight {
 public:
  HostWeight(const HostWeight&) = delete;
  HostWeight& operator=(const HostWeight&) = delete;
  virtual ~HostWeight();

  void try_to_pin();
  bool is_pinned() const { return mapped_ != nullptr; }
  uint8_t* mapped() const { return mapped_; }  // Where kernels see it, if it is pinned.
  size_t packed_bytes() const { return bytes_; }

  virtual Sparsity sparsity() const = 0;
  virtual int widest_row() const = 0;  // Of its input and its result.
  virtual size_t tile_bytes() const = 0;

  // What a prefill pass must stream, in as few buffers of this size as hold it, and at least
  // one. The device must have run all the earlier passes.
  virtual std::vector<Transfer> transfers(size_t buffer_bytes) const = 0;

  // On the CpuWorker's thread.
  virtual void answer(const CpuRequest& request, const Mailbox& box) = 0;
  // Multiplies `rows` rows of the mailbox by some of the weights, which differ from one `round` to
  // the next where they can. Returns their bytes.
  virtual size_t exercise(int rows, int round, const Mailbox& box) = 0;

 protected:
  HostWeight(cpu::CpuDevice& cpu, size_t bytes);

  // What load() has the CPU load lies in this weight's memory, in order and with no gaps.
  template <class Load>
  auto pack(const Load& load) {
    uint8_t* next = data();
    const auto usual = std::exchange(cpu_.context().allocate_weights, [&](size_t bytes) {
      return Buffer(memory_, std::exchange(next, next + bytes));
    });
    auto loaded = load();
    cpu_.context().allocate_weights = usual;
    return loaded;
  }

  // Lists the next packed `matrices`, which became `segments`. With `alternate`, they are two whose
  // rows alternate.
  void add_parts(std::span<const HostMatrix> matrices, std::span<const Segment> segments,
                 bool alternate);

  // Makes tiles of what has arrived, before any later kernel starts. The arguments are repack()'s.
  static void make_tiles(Stream& stream, std::span<const PackedPart> parts, Blocks from,
                         BlockCount count, std::span<const Segment> to, const int32_t* targets);

  uint8_t* data() const { return static_cast<uint8_t*>(memory_.get()); }

  cpu::CpuDevice& cpu_;
  std::vector<PackedPart> parts_;

 private:
  size_t bytes_;
  Buffer memory_;
  uint8_t* mapped_ = nullptr;
  size_t listed_bytes_ = 0;
};

}  // namespace tessera::gpu
