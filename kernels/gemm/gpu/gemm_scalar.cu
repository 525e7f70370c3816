// The portable GEMM, which every faster one must agree with.
#include "kernels/gemm/gpu/gemm_strip.cuh"
#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {
namespace {

template <int kTokens>
void multiply(Stream& stream, const Gemm& gemm, const Grouping& groups, const Segment& segment) {
  with_tile(segment.layout, [&](auto tag) {
    stream.launch(float_strip_kernel<typename decltype(tag)::Type, kTokens>,
                  strip_grid<kTokens>(gemm.x, segment, groups), gemm.x, segment, gemm.out, groups);
  });
}

}  // namespace

void grouped_scalar(Stream& stream, const Gemm& gemm, const Grouping& groups) {
  stream.note("gemm/scalar");
  normalise_source(stream, gemm);
  for (const Segment& segment : gemm.segments)
    (gemm.x.rows == 1 && groups.expert_tiles == nullptr
         ? multiply<1>
         : multiply<kScalarTokens>)(stream, gemm, groups, segment);
}

void gemm_scalar(Stream& stream, const Gemm& gemm) { grouped_scalar(stream, gemm, {}); }

}  // namespace tessera::gpu
