// A layer's cache of offloaded experts. Its bookkeeping is on the device, so the host takes no part
// in a lookup.
#pragma once

#include <cstdint>

#include "kernels/moe/ops.h"
#include "kernels/offload/gpu/mailbox.h"
#include "kernels/offload/offload.h"

namespace tessera::gpu {

inline constexpr int kWholeShare = 1024;

struct ExpertCacheState {
  int32_t held[kMaxExperts];  // The expert in each slot.
  float uses[kMaxExperts];    // Of each expert, with the older ones counting less.
  int32_t owed;               // The part of a fetch that earlier shares left, of kWholeShare.
};

// The copies that must come before a layer's GEMMs.
struct ExpertMoves {
  int32_t fetches, gathers;
  int32_t fetched[kMaxExperts], fetched_to[kMaxExperts];    // From the host's memory.
  int32_t gathered[kMaxExperts], gathered_to[kMaxExperts];  // From the cache's slots.
};

struct ExpertLookup {
  ExpertCacheState* state = nullptr;
  int32_t* host_held = nullptr;  // A pinned copy of `held`.
  int experts = 0;
  int slots = 0;
  int fetched_share = 0;  // Of the misses, in kWholeShare. The CPU gets the others.
  // For a pass with more pairs than slots. It leaves the cache as it is, and gives each expert the
  // place that it has in a whole layer.
  bool bypass = false;

  Routes routes;
  HalfRows x;
  int32_t* places = nullptr;  // Receives routes.experts as places on the GPU, or kNoExpert.
  ExpertMoves* moves = nullptr;
  Mailbox mailbox;
  CpuRequest request;
  ExpertCacheCounts* counts = nullptr;
  ExpertCacheCounts* host_counts = nullptr;  // A pinned copy.
};

// Fetches the misses that were used most, in place of the cached experts that were used least.
void look_up(Stream& stream, const ExpertLookup& lookup);

}  // namespace tessera::gpu
