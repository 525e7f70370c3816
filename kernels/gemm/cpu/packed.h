// A matrix in the layout of kernels/quant/packed_layout.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/device/cpu/kernel_set.h"
#include "kernels/device/device.h"
#include "kernels/quant/packed_layout.h"

namespace tessera::cpu {

struct Strip {
  TensorType type;
  int first_row;  // Among the rows of all parts.
  int rows;
  uint8_t* data;
};

class PackedMatrix final : public CpuMatrix {
 public:
  PackedMatrix(std::span<const HostMatrix> parts, Form form, int lanes, Context& context);

  size_t bytes() const override { return bytes_; }
  void read_row(int row, float* out) const override;

  std::span<const Strip> strips() const { return strips_; }
  bool has_quantised() const { return has_quantised_; }

 private:
  Place place_in(const Strip& strip, int row) const;

  int lanes_;
  size_t bytes_ = 0;
  bool has_quantised_ = false;
  Buffer memory_;
  std::vector<Strip> strips_;
};

}  // namespace tessera::cpu
