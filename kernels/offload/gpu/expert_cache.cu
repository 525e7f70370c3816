#include "kernels/moe/expert_subset.h"
#include "kernels/offload/gpu/expert_cache.h"
#include "kernels/offload/gpu/mailbox.cuh"

namespace tessera::gpu {
namespace {

constexpr float kDecay =
    1 - 1.0F / 64;  // For each pass, so that the cache follows the conversation.

// How many of the keys come before this thread's, from the largest down.
GPU_INLINE int rank_among(const float* keys, int count) {
  const int own = threadIdx.x;
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += keys[i] > keys[own] || (keys[i] == keys[own] && i < own);
  return rank;
}

// Thread i stands for expert i, and for slot i.
__global__ void __launch_bounds__(kMaxExperts) look_up_kernel(ExpertLookup p) {
  __shared__ int pairs_of[kMaxExperts], place_of[kMaxExperts], victims[kMaxExperts];
  __shared__ float uses[kMaxExperts], miss_keys[kMaxExperts], victim_keys[kMaxExperts];
  __shared__ int gathers;
  const int i = threadIdx.x;
  const int pairs = p.routes.rows * p.routes.top_k;
  ExpertCacheState& state = *p.state;
  ExpertMoves& moves = *p.moves;
  pairs_of[i] = 0;
  place_of[i] = kNoExpert;
  gathers = 0;
  begin_kernel();
  const int held = state.held[i], owed = state.owed;
  const float earlier_uses = state.uses[i];
  __syncthreads();

  for (int pair = i; pair < pairs; pair += kMaxExperts)
    atomicAdd(&pairs_of[p.routes.experts[pair]], 1);
  if (i < p.slots) place_of[held] = p.bypass ? held : i;
  __syncthreads();
  state.uses[i] = uses[i] = kDecay * earlier_uses + pairs_of[i];
  const bool hit = i < p.slots && pairs_of[held] > 0;
  const bool missed = pairs_of[i] > 0 && place_of[i] == kNoExpert;
  if (hit && p.bypass) {
    const int index = atomicAdd(&gathers, 1);
    moves.gathered[index] = i;
    moves.gathered_to[index] = held;
  }
  const int hits = __syncthreads_count(hit), misses = __syncthreads_count(missed);
  const int due = owed + p.fetched_share * misses;
  const int fetches = due / kWholeShare;

  if (fetches > 0) {
    // Past the cache, a fetch is worth the rows that it spares the CPU.
    miss_keys[i] = !missed ? -1 : p.bypass ? pairs_of[i] : uses[i];
    victim_keys[i] = i < p.slots && !hit ? -uses[held] : -INFINITY;
    __syncthreads();
    if (!p.bypass && i < p.slots) victims[rank_among(victim_keys, p.slots)] = i;
    const int rank = missed ? rank_among(miss_keys, p.experts) : fetches;
    __syncthreads();
    if (rank < fetches) {
      const int place = p.bypass ? i : victims[rank];
      moves.fetched[rank] = i;
      moves.fetched_to[rank] = place_of[i] = place;
      if (!p.bypass) state.held[place] = p.host_held[place] = i;
    }
    __syncthreads();
  }

  const bool posts = fetches < misses;
  for (int pair = i; pair < pairs; pair += kMaxExperts) {
    const int expert = p.routes.experts[pair];
    p.places[pair] = place_of[expert];
    if (!posts) continue;
    p.mailbox.experts[pair] = place_of[expert] == kNoExpert ? expert : kNoExpert;
    p.mailbox.weights[pair] = p.routes.weights[pair];
  }
  if (posts) post_request(p.mailbox, p.request, p.x);
  if (i != 0) return;
  if (!posts) p.mailbox.tickets->is_open = 0;
  state.owed = due % kWholeShare;
  moves.fetches = fetches;
  moves.gathers = gathers;
  *p.host_counts = *p.counts = {p.counts->hits + hits, p.counts->misses + misses};
}

}  // namespace

void look_up(Stream& stream, const ExpertLookup& lookup) {
  stream.note(lookup.bypass ? "offload/bypass" : "offload/cache");
  stream.launch(look_up_kernel, {dim3(1), kMaxExperts}, lookup);
}

}  // namespace tessera::gpu
