// The arithmetic of SampleRow, shared so that every device draws the same token from a seed.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/device/host_device.h"
#include "kernels/sampling/ops.h"

namespace tessera {

TESSERA_HOST_DEVICE inline bool adjusts_scores(const SampleRow& row) {
  return row.allowed != nullptr || row.bias != nullptr || row.last_seen != nullptr ||
         row.counts != nullptr;
}

// `row` with its true `draw`.
TESSERA_HOST_DEVICE inline SampleRow resolved(SampleRow row) {
  if (row.drafts >= 0) row.draw = *row.position + 1 + row.drafts;
  return row;
}

TESSERA_HOST_DEVICE inline float adjusted_score(const SampleRow& row, Token token, float logit) {
  if (row.allowed != nullptr && (row.allowed[token / 32] >> token % 32 & 1) == 0) return -INFINITY;
  float score = row.bias != nullptr ? logit + row.bias[token] : logit;
  if (row.last_seen == nullptr && row.counts == nullptr) return score;
  const auto draw = static_cast<int32_t>(row.draw);
  int32_t seen = row.last_seen != nullptr ? row.last_seen[token] : 0;
  int32_t count = row.counts != nullptr ? row.counts[token] : 0;
  TESSERA_NO_UNROLL
  for (int i = 1; i <= row.drafts; ++i) {
    if (row.chosen[i] != token) continue;
    seen = draw - row.drafts + i;
    ++count;
  }
  if (row.last_seen != nullptr && seen > 0 && draw - seen < row.repeat_last_n)
    score = score > 0 ? score / row.repeat_penalty : score * row.repeat_penalty;
  if (count > 0) score -= row.presence_penalty + static_cast<float>(count) * row.frequency_penalty;
  return score;
}

// Makes the winner the sequence's last token, which counts towards the penalties of later ones.
TESSERA_HOST_DEVICE inline void record_winner(const SampleRow& row, Token token, bool finite) {
  if (row.chosen != nullptr) *row.chosen = token;
  if (row.position != nullptr) *row.position = static_cast<int32_t>(row.draw);
  if (row.history != nullptr) row.history[row.draw % kMaxDryTokens] = token;
  if (!finite) return;
  if (row.counts != nullptr) ++row.counts[token];
  if (row.last_seen != nullptr) row.last_seen[token] = static_cast<int32_t>(row.draw) + 1;
}

// What SampleOp writes to the sequence's state.
TESSERA_HOST_DEVICE inline void record_sample(const SampleRow& row, Token token, bool finite) {
  if (row.proposes) row.chosen[row.drafts + 1] = token;
  if (row.forced < 0 && row.drafts < 0) record_winner(row, token, finite);
}

// VerifyOp for the sequence whose rows start at `first`, if one does.
TESSERA_HOST_DEVICE inline void verify_drafts(const VerifyOp& op, int first) {
  SampleResult* results = op.results + first;
  for (int i = 0; first + i < op.count && op.rows[first + i].drafts == i; ++i) {
    SampleRow row = op.rows[first + i];
    results[i].rejected = i > 0 && (results[i - 1].rejected || !results[i - 1].finite ||
                                    results[i - 1].token != row.chosen[i]);
    if (results[i].rejected) continue;
    row.draw = *row.position + 1;
    record_winner(row, results[i].token, results[i].finite);
    if (row.accepted != nullptr) *row.accepted = i;
  }
}

// SplitMix64's finaliser.
TESSERA_HOST_DEVICE inline uint64_t mix_bits(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// In (0, 1).
TESSERA_HOST_DEVICE inline float uniform_noise(uint64_t seed, uint32_t draw, Token token) {
  const uint64_t counter = uint64_t{draw} << 32 | static_cast<uint32_t>(token);
  const auto bits = static_cast<uint32_t>(mix_bits(mix_bits(seed) ^ counter) >> 32);
  return fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
}

// The Gumbel-max trick: the largest log-probability plus this noise is an exact sample, with no
// sort or running sum.
TESSERA_HOST_DEVICE inline float gumbel_noise(uint64_t seed, uint32_t draw, Token token) {
  // Floats are dense near 0, so the winning tail is taken from there.
  return -logf(-log1pf(-uniform_noise(seed, draw, token)));
}

}  // namespace tessera
