#include "models/step/workspace.h"

#include "models/layers/host_table.h"
#include "models/step/pooling.h"

namespace tessera {

template <class Allocate>
void Workspace::lay_out(Device& device, const ModelShape& shape, int logit_rows,
                        const Workspace* target, Allocate allocate_new) {
  const auto allocate = [&](size_t bytes) {
    const size_t index = allocations_.size();
    const bool shared = target != nullptr && index < target->allocations_.size() &&
                        target->allocations_[index].bytes >= bytes;
    return allocations_
        .emplace_back(shared ? target->allocations_[index] : Allocation{bytes, allocate_new(bytes)})
        .memory;
  };
  const auto tensor = [&](int rows, int cols) { return allocate(sizeof(float) * rows * cols); };
  for (Buffer& residual : residuals) residual = tensor(limits.rows, shape.residual_width);
  for (Buffer& buffer : activation_buffers)
    buffer = allocate(device.activation_bytes(limits.rows, shape.activation_width));
  projection = tensor(limits.rows, shape.projection_width);
  branch = tensor(limits.rows, shape.branch_width);
  logits = tensor(logit_rows, output_width(shape.pooler, shape.vocab));
  for (const WorkspaceSize& size : shape.family_buffers)
    family_buffers.push_back(allocate(size(device, limits)));
  for (const int cols : shape.carried_widths)
    carried.push_back({tensor(limits.rows, cols), tensor(limits.spans, cols)});
  for (const HostTable* table : shape.host_tables)
    host_rows.push_back(tensor(limits.rows, table->gathered_cols()));
}

Workspace::Workspace(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows,
                     const Workspace* target)
    : limits(most) {
  lay_out(device, shape, logit_rows, target,
          [&](size_t bytes) { return bytes > 0 ? device.allocate(bytes) : nullptr; });
}

size_t Workspace::bytes(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows) {
  size_t total = 0;
  const auto count = [&](size_t bytes) {
    total += bytes;
    return Buffer();
  };
  Workspace dry_run(most);
  dry_run.lay_out(device, shape, logit_rows, nullptr, count);
  if (shape.drafter != nullptr && logit_rows > 0)
    Workspace(most).lay_out(device, *shape.drafter, logit_rows, &dry_run, count);
  return total;
}

}  // namespace tessera
