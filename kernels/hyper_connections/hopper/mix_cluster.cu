// A hyper-connection mix of many tokens on Hopper, in one pass over the streams.
//
// Shapes    streams [token, 4, 4096] f32; projection [24, 4, 4096] f32
// Work      A cluster of eight blocks holds all of the projection's weights in shared memory. A
//           *team*, of a warp for each slice, takes four tokens at a time. Their new streams stay
//           in registers while the team exchanges its sums: for the gates that weigh the streams,
//           and then for the norm. Teams do not wait for each other, so one's loads run under
//           another's arithmetic.
// Numerics  f32 throughout; every sum is in the order of gpu/mix.cu, whose bits it gives.
// Roofline  152 KB a token, against the portable kernels' 216: 0.05 us at 3 TB/s. On the 120
//           multiprocessors that an H100 gives to clusters, its arithmetic takes about as long.
#include <algorithm>

#include "kernels/arch/hopper/cluster.cuh"
#include "kernels/hyper_connections/gpu/mix.cuh"

namespace tessera::gpu {
namespace {

constexpr int kBlocks = 8;
constexpr int kBlockSlices = 4;
constexpr int kSlices = kBlocks * kBlockSlices;
constexpr int kWidth = kSlices * Mix::kSliceCols;
static_assert(kWidth == kOnePassWidth);
constexpr int kTeams = 4;
constexpr int kThreads = kTeams * kBlockSlices * kWarp;
constexpr int kClusterTokens = kTeams * kWarpTokens;
constexpr int kPrefetchedTokens = 2;       // All four would crowd L2.
constexpr int kStaggerNanoseconds = 3000;  // Teams that start together stay in step.
static_assert(kRoundGates == kBlocks);

// Sums over a team's slices. Lanes 8i to 8i + 7 give, and are given, those of token i. A team
// alternates between two of these, so nobody sends again before everybody has read.
template <int kParts>
struct Exchange {
  float4 shares[kParts][kWarpTokens][kSlices];
  Barrier full;

  GPU_INLINE void send(int slice, const float4 (&parts)[kParts]) {
    if (slice % kBlockSlices + lane_id() == 0) full.arrive_expecting(sizeof(shares));
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      send_to_block(&shares[part][lane_id() / kBlocks][slice], parts[part], full,
                    lane_id() % kBlocks);
  }

  GPU_INLINE float4 total(int part) const {
    float4 sum{};
#pragma unroll
    for (int first = 0; first < kSlices; first += kBlocks)
      sum = add_scaled(sum, 1, shares[part][lane_id() / kBlocks][first + lane_id() % kBlocks]);
    const auto over_lanes = [](float value) { return warp_reduce<kBlocks>(value, Sum{}); };
    return {over_lanes(sum.x), over_lanes(sum.y), over_lanes(sum.z), over_lanes(sum.w)};
  }
};

struct Team {
  Exchange<2> gates;  // The first four projections, and the squares.
  Exchange<1> norms;  // Squares before and after the norm's weights.
};

struct Shared {
  SliceWeights weights[kBlockSlices];
  Team teams[kTeams];
};

GPU_INLINE float from_token(float value, int token, int lane) {
  return __shfl_sync(~0U, value, token * kBlocks + lane);
}

// Gives the streams' weighted sum, times the norm's weights, and sends its squares to the team.
GPU_INLINE void weigh(const Mix& mix, int slice, const TokenSlice (&tokens)[kWarpTokens],
                      Team& team, uint32_t lap, float4 (&weighted)[kWarpTokens]) {
  const int own_gate = lane_id() % kStreams;
  const GateLogit logit_of(mix.mixer, own_gate);
  const auto by = load<float4>(mix.norm.weight + slice_column(slice));
  team.gates.full.wait(lap);
  const float4 sums = team.gates.total(0);
  const float sum = own_gate == 0   ? sums.x
                    : own_gate == 1 ? sums.y
                    : own_gate == 2 ? sums.z
                                    : sums.w;
  const float gate =
      pre_gate(mix.mixer, logit_of(stream_gain(mix.mixer, team.gates.total(1).x, kWidth) * sum));

  float before[kWarpTokens], after[kWarpTokens];
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const float4 h = tokens[i].x.weighed({from_token(gate, i, 0), from_token(gate, i, 1),
                                          from_token(gate, i, 2), from_token(gate, i, 3)});
    weighted[i] = {h.x * by.x, h.y * by.y, h.z * by.z, h.w * by.w};
    before[i] = add_dot(0, h, h);
    after[i] = add_dot(0, weighted[i], weighted[i]);
  }
  team.norms.send(slice, {{deal_sums(before), deal_sums(after)}});
}

GPU_INLINE void write_normed(const Mix& mix, int slice, int first,
                             const float4 (&weighted)[kWarpTokens], Team& team, uint32_t lap) {
  team.norms.full.wait(lap);
  const float4 squares = team.norms.total(0);
  const float gain = rsqrtf(squares.x / kWidth + mix.norm.eps);
  const float row_scale = row_scale_for(gain * sqrtf(squares.y));
  const int own_row = first + lane_id() / kBlocks;
  if (slice + lane_id() % kBlocks == 0 && own_row < mix.rows())
    mix.normed.row_scales[own_row] = row_scale;
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const float4 h = scaled(from_token(__fdividef(gain, row_scale), i, 0), weighted[i]);
    if (first + i < mix.rows())
      store(mix.normed.row(first + i) + slice_column(slice),
            uint2{pack_halves(h.x, h.y), pack_halves(h.z, h.w)});
  }
}

__global__ void __cluster_dims__(kBlocks) __launch_bounds__(kThreads, 1) mix_kernel(Mix mix) {
  mix.streams.branch.cols = mix.normed.stride = kWidth;  // For the compiler to know.
  mix.merged.data = nullptr;
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const int warp = uniform_warp_id();
  const int team_index = warp / kBlockSlices;
  const int slice = blockIdx.x % kBlocks * kBlockSlices + warp % kBlockSlices;
  SliceWeights& weights = shared.weights[warp % kBlockSlices];
  Team& team = shared.teams[team_index];
  if (slice % kBlockSlices + lane_id() == 0) {
    team.gates.full.init(1);
    team.norms.full.init(1);
  }
  start_next_kernel();
  stage_weights(mix, slice, team_index, kTeams, weights);
  sync_cluster();
  await_inputs();

  const int stride = gridDim.y * kClusterTokens;
  uint32_t lap = 0;
  int first = (team_index * gridDim.y + blockIdx.y) * kWarpTokens;
  TokenSlice tokens[kWarpTokens];
  __nanosleep(team_index * kStaggerNanoseconds);
  fetch_tokens(mix, slice, first, tokens);
  for (; first < mix.rows(); first += stride, lap ^= 1) {
    const float squares = join_tokens(mix, slice, first, tokens);
#pragma unroll 1
    for (int i = 0; i < kPrefetchedTokens; ++i) prefetch_slice(mix, slice, first + stride + i);
#pragma unroll 1
    for (int gate = 0; gate < kGates; gate += kRoundGates) {
      const float sum = project_tokens(mix, slice, weights, tokens, first, gate);
      if (gate > 0) continue;
      const auto of_gate = [&](int index) { return from_token(sum, lane_id() / kBlocks, index); };
      team.gates.send(slice, {{of_gate(0), of_gate(1), of_gate(2), of_gate(3)}, {squares}});
    }
    float4 weighted[kWarpTokens];
    weigh(mix, slice, tokens, team, lap, weighted);
    fetch_tokens(mix, slice, first + stride, tokens);
    write_normed(mix, slice, first, weighted, team, lap);
  }
  sync_cluster();
}

// A cluster must lie within one group of multiprocessors, so some of those stay idle.
int clusters_at_once() {
  check(
      cudaFuncSetAttribute(mix_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
      "configuring a kernel");
  const cudaLaunchConfig_t config{
      .gridDim = dim3(kBlocks), .blockDim = dim3(kThreads), .dynamicSmemBytes = sizeof(Shared)};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, mix_kernel, &config), "configuring a kernel");
  return clusters;
}

void run_cluster_mix(Stream& stream, const Mix& mix) {
  static const int kClusters = clusters_at_once();
  if (mix.width() != kWidth || mix.rows() < kOnePassTokens || mix.merges() ||
      mix.norm.weight == nullptr || kClusters == 0)
    return run_mix(stream, mix);
  stream.note("streams/cluster");
  const int clusters = std::min(kClusters, ceil_div(mix.rows(), kClusterTokens));
  stream.launch(mix_kernel, {dim3(kBlocks, clusters), kThreads, sizeof(Shared)}, mix);
  find_gates(stream, mix);
}

}  // namespace

const HcKernels kHopperHcKernels{run_cluster_mix, try_gated_mix_mma, try_weigh_wgmma};

}  // namespace tessera::gpu
