// The attention ops on a GPU: when RoPE is fused into attention.
#include <numbers>
#include <stdexcept>

#include "kernels/attention/gpu/attention.h"
#include "kernels/attention/gpu/rope_latent.h"
#include "kernels/device/gpu/gpu_device.h"

namespace tessera::gpu {
namespace {

Rotation rotation_of(Slice qkv, const HeadTransform& transform, const KvLayer& cache) {
  if ((has_scales(cache.key_type) || has_scales(cache.value_type)) && transform.unrotated % 64 != 0)
    throw std::runtime_error(
        "on a GPU, a quantised KV cache needs RoPE on a multiple of 64 columns");
  return {qkv, transform};
}

Attention attention_of(const Stream& stream, const AttentionOp& op) {
  const auto& [queries, options, batch, cache, out] = op;
  return {.batch = own(batch),
          .queries = HalfRows::of(queries),
          .cache = cache,
          .out = HalfRows::of(out),
          .options = options,
          .log2_scale = options.scale * std::numbers::log2e_v<float>,
          .key_tiles_loaded = stream.key_tiles_loaded};
}

}  // namespace

template <>
void execute(GpuDevice& device, const RopeCacheOp& op) {
  rotate_and_cache(device.stream(), rotation_of(op.qkv, op.transform, op.cache), own(op.batch),
                   op.cache, HalfRows::of(op.queries));
}

template <>
void execute(GpuDevice& device, const RopeCacheLatentOp& op) {
  rotate_and_cache_latent(device.stream(), op, own(op.batch));
}

template <>
void execute(GpuDevice& device, const AttentionOp& op) {
  Stream& stream = device.stream();
  attend(stream, device.kernels(), attention_of(stream, op));
}

template <>
void execute(GpuDevice& device, const RopeAttentionOp& op) {
  constexpr int kMaxRows = 32;  // Every split repeats the RoPE, which is too costly for more rows.
  Stream& stream = device.stream();
  Attention a = attention_of(stream, op.attention());
  if (op.qkv.rows > kMaxRows || a.batch.longest_span > 1 || a.selects() || !stream.decodes() ||
      device.kernels().attend_splits == attend_splits_scalar) {
    device.run(op.rope());
    device.run(op.attention());
    return;
  }
  a.rotation = rotation_of(op.qkv, op.transform, op.cache);
  stream.note("rotate/fused");
  attend(stream, device.kernels(), a);
}

}  // namespace tessera::gpu
