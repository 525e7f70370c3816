#include "models/step/workspace.h"

#include "models/layers/host_table.h"

namespace tessera {

template <class Allocate>
void Workspace::lay_out(Device& device, const ModelShape& shape, int logit_rows,
                        Allocate allocate) {
  const auto tensor = [&](int rows, int cols) { return allocate(sizeof(float) * rows * cols); };
  for (Buffer& residual : residuals) residual = tensor(limits.rows, shape.residual_width);
  for (Buffer& buffer : activation_buffers)
    buffer = allocate(device.activation_bytes(limits.rows, shape.activation_width));
  projection = tensor(limits.rows, shape.projection_width);
  branch = tensor(limits.rows, shape.branch_width);
  logits = tensor(logit_rows, shape.vocab);
  for (const WorkspaceSize& size : shape.family_buffers)
    family_buffers.push_back(allocate(size(device, limits)));
  for (const int cols : shape.carried_widths)
    carried.push_back({tensor(limits.rows, cols), tensor(limits.spans, cols)});
  for (const HostTable* table : shape.host_tables)
    host_rows.push_back(tensor(limits.rows, table->gathered_cols()));
}

Workspace::Workspace(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows)
    : limits(most) {
  lay_out(device, shape, logit_rows,
          [&](size_t bytes) { return bytes > 0 ? device.allocate(bytes) : nullptr; });
}

size_t Workspace::bytes(Device& device, const ModelShape& shape, BatchLimits most, int logit_rows) {
  Workspace dry_run;
  dry_run.limits = most;
  size_t total = 0;
  dry_run.lay_out(device, shape, logit_rows, [&](size_t bytes) {
    total += bytes;
    return Buffer();
  });
  return total;
}

}  // namespace tessera
