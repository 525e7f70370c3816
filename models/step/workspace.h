// The device memory for a step's activations. It is allocated once.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "kernels/device/device.h"
#include "models/model_shape.h"

namespace tessera {

struct Workspace {
  // For steps within `most`, whose logits are taken `logit_rows` at a time. A drafter never runs
  // while its target does, so it shares each of the `target`'s buffers that is large enough.
  Workspace(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows,
            const Workspace* target = nullptr);
  // With logits, also of the shape's drafter.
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
  struct Allocation {
    size_t bytes = 0;
    Buffer memory;
  };

  explicit Workspace(BatchLimits most) : limits(most) {}

  template <class Allocate>
  void lay_out(Device& device, const ModelShape& shape, int logit_rows, const Workspace* target,
               Allocate allocate_new);

  std::vector<Allocation> allocations_;
};

}  // namespace tessera
