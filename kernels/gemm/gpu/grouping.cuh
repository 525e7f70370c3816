// How a dense kernel, whose blocks each take a run of tokens, serves a grouped product too.
#pragma once

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/gemm/gpu/gemm.h"
#include "kernels/gemm/gpu/grouping.h"

namespace tessera::gpu {

template <int kTokens>
int count_bundles(const Grouping& groups, const HalfRows& x) {
  return groups.bundles != nullptr ? groups.count : ceil_div(x.rows, kTokens);
}

// A dense product is that of a lone expert. In a grouped one this waits for the kernel before.
template <int kTokens>
GPU_INLINE Bundle bundle_at(const Grouping& groups, const HalfRows& x, int index) {
  if (groups.bundles == nullptr) return {0, index * kTokens, min((index + 1) * kTokens, x.rows)};
  await_inputs();
  return groups.bundles[index];
}

// What emit() needs to know of the input.
GPU_INLINE HalfRows units_of(const Grouping& groups, const HalfRows& x, const Bundle& bundle) {
  return {.units = groups.bundles != nullptr ? groups.units : x.units, .rows = bundle.end};
}

// A vendor's kernels for tiles of tokens, in f16 and in int8.
struct TileLaunchers {
  using Launch = void (*)(Queue&, const Product&, const Grouping&, const ByteRows&, const Segment&);

  Launch narrow_halves, wide_halves, narrow_bytes, wide_bytes;
};

inline void launch_tiles(Queue& queue, const Product& product, const Grouping& groups,
                         const TileLaunchers& kernels) {
  queue.note(product.takes_bytes() ? "linear/int8-mma" : "linear/f16-mma");
  normalise_source(queue, product);
  const ByteRows bytes = product.takes_bytes() ? quantise(queue, product.x) : ByteRows{};
  for (const Segment& segment : product.segments) {
    // Narrow tiles unpack each weight more often, but they fill the card.
    const bool fills = 2 * segment.panels() * (product.x.rows / 96) > queue.multiprocessors;
    const bool wide = groups.bundles != nullptr ? groups.tokens > kNarrowTileTokens : fills;
    const auto launch = segment.takes_bytes()
                            ? (wide ? kernels.wide_bytes : kernels.narrow_bytes)
                            : (wide ? kernels.wide_halves : kernels.narrow_halves);
    launch(queue, product, groups, bytes, segment);
  }
}

}  // namespace tessera::gpu
