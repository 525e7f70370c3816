// The `up` GEMM of a gated hyper-connection mix on Hopper, with the gated mean as its epilogue.
//
// Shapes    low_act [token, rank <= 320] f16; up [4 x width, rank]; n [token, 4 x width] f16
// Work      A block keeps 128 tokens of low_act in shared memory. Each of its two warpgroups takes
//           64 columns of the result at a time, stream after stream, so the gates never leave its
//           registers. n comes by TMA, a job ahead, and the next stream's weights come straight
//           from L2 under the epilogue. One warpgroup's MMAs run under the other's epilogue.
// Numerics  f16 operands, f32 sums, gates and mean.
// Roofline  At a width of 2,560: 6.6 MFLOP and 25 KB of memory a token, or 9 ns. L2 also delivers
//           the weights for every 128 tokens, which makes 76 KB, or 14 ns at 5.5 TB/s.
#include "kernels/arch/gpu/fragments.cuh"
#include "kernels/arch/hopper/tma.cuh"
#include "kernels/arch/hopper/wgmma.cuh"
#include "kernels/gemm/cuda/held_weights.cuh"
#include "kernels/hyper_connections/gpu/gated_mix.cuh"
#include "kernels/hyper_connections/gpu/mix.h"

namespace tessera::gpu {
namespace {

constexpr int kTokens = 128;
constexpr int kGroups = 2;
constexpr int kBoxBytes = kTokens * kPanelRowBytes;
constexpr int kSums = kTokens / 2;

struct Problem {
  CUtensorMap low_act, normed;
  const float* row_scales;  // Of low_act.
  Segment up;
  HalfRows out;
};

struct alignas(1024) Shared {
  uint8_t low_act[kHeldRankTiles][kBoxBytes];
  uint8_t normed[kGroups][kStreams][kBoxBytes];
  float slopes[kTokens];  // From a sum to the argument of sigmoid_of_scaled().
  Barrier low_act_full;
  Barrier normed_full[kGroups][kStreams];
};

template <bool kHalves>
class Warpgroup {
 public:
  GPU_INLINE Warpgroup(const Problem& p, Shared& shared)
      : p_(p), shared_(shared), index_(uniform_warp_id() / 4) {}

  // A job is a panel of the result's columns.
  GPU_INLINE int first_job() const { return blockIdx.y + index_ * gridDim.y; }
  GPU_INLINE static int next(int job) { return job + kGroups * gridDim.y; }
  GPU_INLINE bool exists(int job) const { return job * kPanelCols < p_.out.stride; }

  GPU_INLINE void fetch_weights(int job, int hc_stream) {
    const int last = p_.out.stride - kPanelCols;
    const int strip =
        (hc_stream * p_.out.stride + min(job * kPanelCols, last)) / kTileRows + warp_id() % 4;
    if constexpr (kHalves)
      weights_.template read_as<HalfTile>(p_.up, strip, 0);
    else
      weights_.read(p_.up, strip, 0);
  }

  GPU_INLINE void fetch_normed(int job, int hc_stream) const {
    if (threadIdx.x % kWarpgroup != 0 || !exists(job)) return;
    Barrier& full = shared_.normed_full[index_][hc_stream];
    full.arrive_expecting(kBoxBytes);
    copy_box(shared_.normed[index_][hc_stream], p_.normed, blockIdx.x * kTokens,
             hc_stream * p_.out.stride + job * kPanelCols, full);
  }

  GPU_INLINE void run(int job, uint32_t lap) {
    float total[kSums] = {};
#pragma unroll 1
    for (int hc_stream = 0; hc_stream < kStreams; ++hc_stream) {
      float sums[kSums];
      multiply(sums);
      const bool more = hc_stream + 1 < kStreams || !exists(next(job));
      fetch_weights(more ? job : next(job), more ? min(hc_stream + 1, kStreams - 1) : 0);
      shared_.normed_full[index_][hc_stream].wait(lap);
      weigh(sums, {shared_.normed[index_][hc_stream]}, total);
      asm volatile("bar.sync %0, %1;" ::"r"(1 + index_), "n"(kWarpgroup) : "memory");
      fetch_normed(next(job), hc_stream);
    }
    write(job, total);
  }

 private:
  GPU_INLINE void multiply(float (&sums)[kSums]) {
    const Descriptor low_act = Descriptor::of(shared_.low_act);
    pin(weights_.steps);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < weights_.kSteps; ++step)
      wgmma(sums, weights_.steps[step],
            low_act + step / kTileSteps * kBoxBytes + step % kTileSteps * kStepCols * 2, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    pin(weights_.steps);
  }

  // Of each 8 tokens a lane has two, and of those two neighbouring columns.
  GPU_INLINE static int token(int run, int i) { return 8 * run + lane_id() % 4 * 2 + i; }
  GPU_INLINE static int col() { return warp_id() % 4 * kTileRows + lane_id() / 4 * 2; }

  GPU_INLINE void weigh(const float (&sums)[kSums], SharedTile<kPanelRowBytes> normed,
                        float (&total)[kSums]) const {
    const uint8_t* own[] = {normed.at(token(0, 0), col() / 8) + col() % 8 * 2,
                            normed.at(token(0, 1), col() / 8) + col() % 8 * 2};
#pragma unroll
    for (int run = 0; run < kTokens / 8; ++run) {
      const auto slopes = load<float2>(shared_.slopes + token(run, 0));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 n = unpack_halves(load<uint32_t>(own[i] + run * 8 * kPanelRowBytes));
        const float slope = i == 0 ? slopes.x : slopes.y;
        const int e = 4 * run + i;
        total[e] = fmaf(sigmoid_of_scaled(sums[e] * slope), n.x, total[e]);
        total[e + 2] = fmaf(sigmoid_of_scaled(sums[e + 2] * slope), n.y, total[e + 2]);
      }
    }
  }

  GPU_INLINE void write(int job, const float (&total)[kSums]) const {
    const int first = blockIdx.x * kTokens + token(0, 0);
    uint16_t* start = settled(p_.out.row(first) + job * kPanelCols + col());
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int offset = i / 2 * 8 + i % 2, e = i / 2 * 4 + i % 2;
      const uint32_t pair =
          pack_halves(total[e] * GatedMix::kSumToOut, total[e + 2] * GatedMix::kSumToOut);
      if (offset < p_.out.rows - first) store(start + offset * unsigned(p_.out.stride), pair);
    }
  }

  const Problem& p_;
  Shared& shared_;
  const int index_;
  HeldWeights<kHeldRankTiles> weights_;
};

// The grid's x is a run of tokens, and its y divides the jobs.
template <bool kHalves>
__global__ void __launch_bounds__(kGroups* kWarpgroup, 1)
    weigh_kernel(const __grid_constant__ Problem p) {
  Shared& shared = *reinterpret_cast<Shared*>(aligned_shared());
  if (threadIdx.x == 0) {
    shared.low_act_full.init(1);
    for (auto& barriers : shared.normed_full)
      for (Barrier& full : barriers) full.init(1);
    publish_shared();
  }
  __syncthreads();
  start_next_kernel();
  Warpgroup<kHalves> group(p, shared);
  group.fetch_weights(group.first_job(), 0);
  await_inputs();

  const int first = blockIdx.x * kTokens;
  if (threadIdx.x == 0) {
    shared.low_act_full.arrive_expecting(sizeof(shared.low_act));
    for (int i = 0; i < kHeldRankTiles; ++i)
      copy_box(shared.low_act[i], p.low_act, first, i * kPanelCols, shared.low_act_full);
  }
  for (int hc_stream = 0; hc_stream < kStreams; ++hc_stream)
    group.fetch_normed(group.first_job(), hc_stream);
  if (threadIdx.x < kTokens)
    shared.slopes[threadIdx.x] =
        kMinusLog2E * p.row_scales[min(first + threadIdx.x, p.out.rows - 1)];
  __syncthreads();
  shared.low_act_full.wait(0);
  uint32_t lap = 0;
#pragma unroll 1
  for (int job = group.first_job(); group.exists(job); job = group.next(job), lap ^= 1)
    group.run(job, lap);
}

// Among how many blocks to divide the jobs of a run of tokens. Starting one costs about half a job.
int choose_splits(const Stream& stream, int runs, int jobs) {
  const auto cost = [&](int splits) {
    const int each = ceil_div(jobs, splits);
    return ceil_div(runs * splits, stream.multiprocessors) * (1 + each + ceil_div(each, kGroups));
  };
  int best = 1;
  for (int splits = 2; splits <= jobs; ++splits)
    if (cost(splits) < cost(best)) best = splits;
  return best;
}

}  // namespace

bool try_weigh_wgmma(Stream& stream, const GatedMix& mix, std::span<const Segment> up) {
  if (!mix.can_hold(up)) return false;
  stream.note("gated_streams/wgmma");
  const Problem p{
      .low_act = map_halves(mix.low_act.values, mix.rows(), mix.low_act.stride, kTokens),
      .normed = map_halves(mix.normed.values, mix.rows(), mix.normed.stride, kTokens),
      .row_scales = mix.low_act.row_scales,
      .up = up.front(),
      .out = mix.out};
  const int runs = ceil_div(mix.rows(), kTokens);
  const dim3 blocks(runs, choose_splits(stream, runs, mix.width() / kPanelCols));
  stream.launch(p.up.layout == Layout::kF16 ? weigh_kernel<true> : weigh_kernel<false>,
                {blocks, kGroups * kWarpgroup, sizeof(Shared)}, p);
  return true;
}

}  // namespace tessera::gpu
