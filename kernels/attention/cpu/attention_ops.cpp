// The attention ops on the CPU.
#include "kernels/attention/cpu/rope.h"
#include "kernels/device/cpu/cpu_device.h"

namespace tessera::cpu {

template <>
void execute(CpuDevice& device, const RopeCacheOp& op) {
  const auto& [qkv, transform, batch, cache, queries] = op;
  const RotaryArgs args{qkv, transform, own(batch), cache, dense(queries)};
  device.scratch().reserve(device.context().pool.threads(), size_t{2} * args.batch.shape().size);
  device.for_rows(args.queries, [&](int row, int thread) {
    rotate_and_cache_row(device.kernels(), args, row, device.scratch().of(thread));
  });
}

template <>
void execute(CpuDevice& device, const RopeCacheLatentOp& op) {
  device.for_rows(dense(op.queries), [&](int row, int /*thread*/) {
    rotate_and_cache_latent(device.kernels(), op, row);
  });
}

template <>
void execute(CpuDevice& device, const AttentionOp& op) {
  const auto& [queries, options, batch, cache, out] = op;
  device.kernels().attention({dense(queries), options, own(batch), cache, dense(out)});
  if (options.cos_sin == nullptr) return;
  device.for_rows(dense(out), [&](int row, int /*thread*/) {
    undo_rope(options.cos_sin + static_cast<size_t>(row) * kRopeColumns, own(batch).shape().size,
              {row_of(dense(out), row), row_of(dense(out), row + 1)});
  });
}

template <>
void execute(CpuDevice& device, const RopeAttentionOp& op) {
  device.run(op.rope());
  device.run(op.attention());
}

}  // namespace tessera::cpu
