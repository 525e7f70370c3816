// The collectives of tensor parallelism, for either vendor. See kernels/collective/ops.h.
//
// Work      A block for each lane, which waits only for the same block of the other ranks. A thread
//           writes and reads the same four words of every tile.
// Numerics  f32 sums in rank order, so every rank gets the same bits.
// Roofline  A tile takes a posted write and a read across the link, about 3 us through the host.
//           With 64 lanes in flight, the link's bandwidth is the limit from about 100 KB on.
#include "kernels/collective/gpu/collectives.h"

#include <algorithm>

#include "kernels/arch/gpu/intrinsics.cuh"
#include "kernels/collective/exchange.h"
#include "kernels/device/gpu/activations.h"

namespace tessera::gpu {
namespace {

constexpr int kThreads = Mailboxes::kTileWords / 4;
constexpr uint32_t kPollsBetweenChecks = 256;

using Quad = Words<4>;

// False if this rank or another has given up.
GPU_INLINE bool await_quad(const Mailboxes& boxes, const uint32_t* address, uint32_t tag,
                           Quad& quad) {
  for (uint32_t polls = 1;; ++polls) {
    quad = load_uncached(address);
    uint32_t stale = 0;
    for (const uint32_t word : quad.at) stale |= word ^ tag;
    if ((stale & 1) == 0) return true;
    if (polls % kPollsBetweenChecks != 0) continue;
    volatile uint32_t& failed = *boxes.failed;
    if (polls >= boxes.patience) failed = 1;
    if (failed != 0) return false;
  }
}

template <class Collective>
__global__ void __launch_bounds__(kThreads) exchange_kernel(Mailboxes* all, Collective work) {
  // Read ahead of the inputs. Only the turns change between launches.
  __shared__ uint32_t *to[kMaxRanks], *from[kMaxRanks];
  const Mailboxes& boxes = *all;
  const int rank = boxes.rank, ranks = boxes.ranks, words = work.words();
  if (threadIdx.x < kMaxRanks) {
    to[threadIdx.x] = boxes.to[threadIdx.x];
    from[threadIdx.x] = boxes.from[threadIdx.x];
  }
  // Kernels that start early wait on the card, and could leave no room for the other rank's.
  if (!boxes.shares_card) start_next_kernel();
  __syncthreads();
  await_inputs();
  uint32_t turn = *static_cast<volatile uint32_t*>(&all->turns[blockIdx.x]);
  bool alive = true;
  for (int tile = blockIdx.x * Mailboxes::kTileWords; tile < words && alive;
       tile += Mailboxes::kLanes * Mailboxes::kTileWords, ++turn) {
    const int first = tile + 4 * threadIdx.x;
    const int slot = Mailboxes::slot(blockIdx.x, turn) + 4 * threadIdx.x;
    const uint32_t tag = Mailboxes::tag(turn);
    Quad own;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      own.at[i] = (bits_as<uint32_t>(work.own(min(first + i, words - 1))) & ~1U) | tag;
    for (int r = 0; r < ranks; ++r)
      if (r != rank) store_uncached(to[r] + slot, own);
    float bases[4], sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) bases[i] = work.base(min(first + i, words - 1));
    for (int r = 0; r < ranks && alive; ++r) {
      Quad quad = own;
      if (r != rank) alive = await_quad(boxes, from[r] + slot, tag, quad);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first + i < words)
          work.take(first + i, r, ranks, bits_as<float>(quad.at[i] & ~1U), bases[i], sums[i]);
    }
  }
  start_next_kernel();  // The other ranks' kernels have run by now.
  __syncthreads();
  if (threadIdx.x == 0) all->turns[blockIdx.x] = turn;
}

template <class Collective>
void exchange(Stream& stream, Mailboxes* boxes, const Collective& work) {
  const int blocks = std::min(ceil_div(work.words(), Mailboxes::kTileWords), Mailboxes::kLanes);
  stream.note("collective/exchange");
  stream.launch(exchange_kernel<Collective>, {dim3(blocks), kThreads}, boxes, work);
}

// A block for each row.
__global__ void __launch_bounds__(kThreads) sum_kernel(HalfRows first, SumActivationsOp op) {
  begin_kernel();
  float* out = op.out.data + static_cast<size_t>(blockIdx.x) * op.out.cols;
  for (int col = 4 * threadIdx.x; col < op.out.cols; col += 4 * kThreads) {
    float sums[4] = {};
    for (int term = 0; term < op.count; ++term) {
      const float scale = first.row_scales[term * op.stride / sizeof(float) + blockIdx.x];
      const auto halves =
          load<Words<2>>(first.row(blockIdx.x) + term * op.stride / sizeof(uint16_t) + col);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 pair = unpack_halves(halves.at[i]);
        sums[2 * i] += scale * pair.x, sums[2 * i + 1] += scale * pair.y;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (col + i < op.out.cols)
        out[col + i] = op.write == Write::kAdd ? out[col + i] + sums[i] : sums[i];
  }
}

}  // namespace

void all_reduce(Stream& stream, const AllReduceOp& op) {
  exchange(stream, op.mailboxes, Reduction{op});
}

void all_gather(Stream& stream, const AllGatherOp& op) {
  exchange(stream, op.mailboxes, Gathering{op});
}

void sum_activations(Stream& stream, const SumActivationsOp& op) {
  stream.launch(sum_kernel, {dim3(op.out.rows), kThreads}, HalfRows::of(op.first), op);
}

}  // namespace tessera::gpu
