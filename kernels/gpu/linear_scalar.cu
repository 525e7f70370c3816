// The portable product, which every faster one must agree with.
#include "kernels/gpu/linear_strip.cuh"

namespace tessera::gpu {
namespace {

template <int kTokens>
void multiply(Queue& queue, const Product& product, const Segment& segment) {
  with_tile(segment.layout, [&](auto tag) {
    queue.launch(float_strip_kernel<typename decltype(tag)::Type, kTokens>,
                 strip_grid<kTokens>(product.x, segment), product.x, segment, product.out);
  });
}

}  // namespace

void linear_scalar(Queue& queue, const Product& product) {
  queue.note("linear/scalar");
  normalise_source(queue, product);
  for (const Segment& segment : product.segments)
    (product.x.rows == 1 ? multiply<1> : multiply<8>)(queue, product, segment);
}

}  // namespace tessera::gpu
