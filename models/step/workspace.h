// The device memory for a step's activations. It is allocated once.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "kernels/device/device.h"
#include "models/model_shape.h"

namespace tessera {

struct Workspace {
  // For steps within `most`, whose logits are taken `logit_rows` at a time.
  Workspace(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows);
  static size_t bytes(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows);

  struct CarriedRows {
    Buffer all, needed;
  };

  BatchLimits limits;
  std::array<Buffer, 2> residuals, activation_buffers;
  Buffer projection, branch, logits;
  std::vector<Buffer> family_buffers;
  std::vector<CarriedRows> carried;
  std::vector<Buffer> host_rows;  // For each of ModelShape::host_tables.

 private:
  Workspace() = default;

  template <class Allocate>
  void lay_out(Device& device, const ModelShape& shape, int logit_rows, Allocate allocate);
};

}  // namespace tessera
